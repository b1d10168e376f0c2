"""The convergence plot of a run. A kernel's curve is as in tracking.py."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

_NAMED_KERNELS = 8


def total_curve(kernels: Sequence[Mapping[str, Any]]) -> list[tuple[int, float]]:
    """(Trials so far, total ms), from the point where every kernel has a time."""
    events = sorted(
        (order, number, step, ms)
        for number, kernel in enumerate(kernels)
        for step, order, ms in kernel["curve"]
    )
    latest: dict[int, tuple[int, float]] = {}
    points, trials, total = [], 0, 0.0
    for _, number, step, ms in events:
        old_step, old_ms = latest.get(number, (0, 0.0))
        latest[number] = step, ms
        trials += step - old_step
        total += kernels[number]["count"] * (ms - old_ms)
        if len(latest) == len(kernels):
            points.append((trials, total))
    return points


def draw_convergence(kernels: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure(figsize=(11, 4), dpi=110, layout="constrained")
    whole, each = figure.subplots(1, 2)
    if total := total_curve(kernels):
        whole.step(*zip(*total, strict=True), where="post", label="best trials so far")
        for field, label, colour in (
            ("best_ms", "winners, timed again", "tab:green"),
            ("library_ms", kernels[0]["library"], "tab:red"),
        ):
            if all(kernel[field] for kernel in kernels):
                label = label.replace("$", r"\$")
                time = sum(kernel["count"] * kernel[field] for kernel in kernels)
                whole.axhline(time, color=colour, linestyle="--", label=label)
        whole.legend()
    whole.set(title="All kernels (measured)", xlabel="trials", ylabel="total ms")

    measured = [kernel for kernel in kernels if kernel["curve"]]
    measured.sort(key=lambda kernel: -kernel["count"] * kernel["curve"][0][2])
    for rank, kernel in enumerate(measured):
        steps, _, times = zip(*kernel["curve"], strict=True)
        grey = {"color": "0.8", "linewidth": 0.8, "zorder": 1}
        style = {"label": kernel["name"]} if rank < _NAMED_KERNELS else grey
        default = kernel["default_ms"] or times[0]
        each.step(steps, [default / time for time in times], where="post", **style)
    if measured:
        each.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    each.set(title="Each kernel (measured)", xlabel="trials", ylabel="speed over the default")
    return figure

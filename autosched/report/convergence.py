"""Draws the convergence plot of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from autosched.report.curves import total_curve

_NAMED_KERNELS = 8
_DRAWN_KERNELS = 64


def draw_convergence(kernels: Sequence[Mapping[str, Any]]) -> Figure:
    """Draws the plot. Each kernel is the fields of its result, and its `curve` from curves.py."""
    figure = Figure(figsize=(11, 4), dpi=110, layout="constrained")
    whole, each = figure.subplots(1, 2)
    _draw_total(whole, kernels)
    _draw_each(each, [kernel for kernel in kernels if kernel["curve"]])
    return figure


def _draw_total(axes: Axes, kernels: Sequence[Mapping[str, Any]]) -> None:
    axes.set(title="All kernels (measured)", xlabel="trials", ylabel="total ms")
    total = total_curve(kernels)
    if not total:
        untimed = sum(not kernel["curve"] for kernel in kernels)
        note = f"No total: {untimed:,} of the {len(kernels):,} kernels have no time"
        axes.text(0.5, 0.5, note, ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    label = f"best so far, ending at {total[-1][1]:.4g} ms"
    axes.step(*zip(*total, strict=True), where="post", marker="o", markevery=[-1], label=label)
    if all(kernel["library_ms"] and not kernel["busy"] for kernel in kernels):
        library_ms = sum(kernel["count"] * kernel["library_ms"] for kernel in kernels)
        library = kernels[0]["library"].replace("$", r"\$")
        axes.axhline(library_ms, color="tab:red", linestyle="--", label=library)
    axes.legend()


def _draw_each(axes: Axes, kernels: Sequence[Mapping[str, Any]]) -> None:
    heaviest = sorted(kernels, key=lambda kernel: -kernel["count"] * kernel["best_ms"])
    for rank, kernel in enumerate(heaviest[:_DRAWN_KERNELS]):
        steps, _, times = zip(*kernel["curve"], strict=True)
        grey = {"color": "0.8", "linewidth": 0.8, "zorder": 1}
        style = {"label": kernel["name"]} if rank < _NAMED_KERNELS else grey
        default = kernel["default_ms"] or times[0]
        speeds = [default / time for time in times]
        axes.step(steps, speeds, where="post", marker=".", markevery=[-1], **style)
    if kernels:
        axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    only_some = len(kernels) > _DRAWN_KERNELS
    title = f"The {_DRAWN_KERNELS} heaviest kernels" if only_some else "Each kernel"
    axes.set(title=f"{title} (measured)", xlabel="trials", ylabel="speed over the default")

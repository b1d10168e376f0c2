"""Draws docs/plots from the raw results. Each file holds a digest of the results that it shows."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from experiments import raw
from experiments.figures import races, tables
from experiments.figures.races import NO_WINOGRAD, OURS, STOCK_OPENVINO
from experiments.raw import Result

FOLDER = raw.ROOT / "docs" / "plots"

_DIGEST = "Digest of the raw results"
_BAR_COLOURS = ("#1f77b4", "#9ecae1", "0.35", "0.6", "0.82", "#fdae6b")
_BAR_WIDTH = 0.15
_Z_95 = 1.96  # A 95% interval reaches this many standard errors each way.


def draw(name: str) -> Path:
    path = FOLDER / f"{name}.png"
    figure = CHARTS[name](*tables.results_of(name).values())
    figure.savefig(path, dpi=100, metadata={_DIGEST: _digest(name)})
    return path


def is_current(name: str) -> bool:
    path = FOLDER / f"{name}.png"
    if not path.exists():
        return False
    with Image.open(path) as image:
        return image.info.get(_DIGEST) == _digest(name)


def _digest(name: str) -> str:
    return hashlib.sha256(json.dumps(tables.results_of(name)).encode()).hexdigest()


def _speed(*results: Result) -> Figure:
    grouped = races.by_threads(results)
    figure = Figure(figsize=(11, 0.8 + 2.7 * len(grouped)), layout="constrained")
    panels = figure.subplots(len(grouped), squeeze=False)[:, 0]
    for axes, (threads, group) in zip(panels, grouped.items(), strict=True):
        speeds = [_speeds(result) for result in group]
        places = np.arange(len(group))
        for number, (who, colour) in enumerate(zip(speeds[0], _BAR_COLOURS, strict=True)):
            heights = [each[who] for each in speeds]
            offset = _BAR_WIDTH * (number - (len(_BAR_COLOURS) - 1) / 2)
            bars = axes.bar(places + offset, heights, _BAR_WIDTH, label=who, color=colour)
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.6, zorder=0)
        axes.set_xticks(places, [races.TITLES[result["name"]] for result in group])
        axes.set_title("1 thread" if threads == 1 else f"{threads} threads")
        axes.margins(x=0.01, y=0.1)
    about = results[0]["about"]
    figure.suptitle(f"Measured on {about['cpu']} ({about['arch']}); float32 unless it says so")
    figure.supylabel("speed over the fastest float32 peer", fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure


def _speeds(result: Result) -> dict[str, float]:
    """Returns the height of each bar of one model."""
    direct = NO_WINOGRAD if NO_WINOGRAD in result["tuning"] else OURS
    ms = {OURS: races.total_ms(result, OURS), NO_WINOGRAD: races.total_ms(result, direct)}
    for library in ("ONNX Runtime", "OpenVINO", "PyTorch"):
        ms[library] = races.fastest_peer_ms(result, library)
    stock = f"{STOCK_OPENVINO} ({races.precision_of(result, STOCK_OPENVINO)})"
    ms[stock] = races.total_ms(result, STOCK_OPENVINO)
    return {who: races.fastest_peer_ms(result) / time for who, time in ms.items()}


def _transfer(result: Result) -> Figure:
    parts = result["parts"]
    figure = Figure(figsize=(0.8 + 3.4 * len(parts), 3), layout="constrained")
    for part, axes in zip(parts, figure.subplots(1, len(parts), squeeze=False)[0], strict=True):
        _draw_curves(part, axes)
    return figure


def _draw_curves(part: dict[str, Any], axes: Any) -> None:
    kernels = len(part["kinds"])
    for source, found in part["sources"].items():
        length = max(map(int, found["by_kernel"]))
        steps = np.arange(1, length + 1)
        mean = np.array(found["mean"][:length])
        error = _Z_95 * np.array(found["deviation"][:length]) / kernels**0.5
        axes.plot(steps, mean, label=source)
        axes.fill_between(steps, mean - error, np.minimum(1, mean + error), alpha=0.15)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(
        title=f"{part['target']}, {kernels} kernels (replayed)",
        xlabel="measurements a kernel",
        ylabel="best found / best in the log",
    )
    axes.legend(loc="lower right")


def _exhaustive(result: Result) -> Figure:
    figure = Figure(figsize=(5.4, 3), layout="constrained")
    axes = figure.subplots()
    goal = result["goals"][0]
    steps = np.arange(1, result["budget"] + 1)
    for sampler, counts in goal["trials"].items():
        needed = np.array([count or np.inf for count in counts])
        axes.plot(steps, (needed[:, None] <= steps).mean(axis=0), label=sampler)
    axes.set(
        title="The exhaustive A100 space (replayed)",
        xlabel="trials",
        ylabel=f"seeds within {goal['within'] - 1:.0%} of the best",
    )
    axes.legend()
    return figure


def _cpu_prior(result: Result) -> Figure:
    figure = Figure(figsize=(5.4, 2), layout="constrained")
    axes = figure.subplots()
    ratios = result["over_full_tune"]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2f", padding=2)
    axes.set(
        title=f"{result['kernels']} kernels of SqueezeNet (measured)",
        xlabel="time over the full tune's",
    )
    axes.margins(x=0.15)
    return figure


# Each shows the same results as the table of its name.
CHARTS: dict[str, Callable[..., Figure]] = {
    "cpu-prior": _cpu_prior,
    "exhaustive": _exhaustive,
    "speed": _speed,
    "transfer-every-device": _transfer,
    "transfer-misleading": _transfer,
    "transfer-other-targets": _transfer,
    "transfer-replay": _transfer,
    "transfer-top": _transfer,
}

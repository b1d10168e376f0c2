"""The lines and the chart of `benchmark`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

OURS = "autosched"
_TITLES = {
    "kernels": "ResNet-50's\nkernel list",
    "resnet50": "ResNet-50",
    "resnet18": "ResNet-18",
    "vgg19": "VGG-19",
    "mobilenet_v2": "MobileNetV2",
    "minilm": "MiniLM-L6",
    "resnet50_batch8": "ResNet-50,\nbatch 8",
}


def speed(ms: Mapping[str, float]) -> float:
    """Ours, over the fastest peer's."""
    return min(time for name, time in ms.items() if name != OURS) / ms[OURS]


def describe(result: Mapping[str, Any]) -> str:
    times = ", ".join(f"{name} {ms:.2f} ms" for name, ms in result["ms"].items())
    limits = result["limits"]
    parts = [
        f"{speed(result['ms']):.2f}x the fastest peer ({times})",
        f"peak {limits['gflops']:.0f} GFLOPS and {limits['memory_gb_per_s']:.0f} GB/s",
    ]
    parts += [
        f"{key} {result[key]:.3g}"
        for key in ("error", "tuned_s", "trials", "two_threads_speedup")
        if key in result
    ]
    if "kernels" in result:
        worst = sorted((speed(row["ms"]), row["name"]) for row in result["kernels"])[:3]
        parts.append("slowest: " + ", ".join(f"{name} {ratio:.2f}x" for ratio, name in worst))
    return "; ".join(parts)


def draw(folder: Path, names: Sequence[str], device: str) -> None:
    """Every result in the folder, as speed.png."""
    counts = sorted({int(path.stem.rpartition("-")[2]) for path in folder.glob("*-*.json")})
    figure = Figure(figsize=(9.5, 0.4 + 2.7 * len(counts)), dpi=100, layout="constrained")
    for threads, (axes,) in zip(counts, figure.subplots(len(counts), squeeze=False), strict=True):
        paths = {name: folder / f"{name}-{threads}.json" for name in names}
        results = {
            name: json.loads(path.read_text())["ms"]
            for name, path in paths.items()
            if path.exists()
        }
        places = np.arange(len(results))
        for number, (who, colour) in enumerate(
            zip(next(iter(results.values())), ("tab:blue", "0.35", "0.6", "0.82"), strict=True)
        ):
            speeds = [speed(ms) * ms[OURS] / ms[who] for ms in results.values()]
            bars = axes.bar(places + 0.2 * (number - 1.5), speeds, 0.2, label=who, color=colour)
            if who == OURS:
                axes.bar_label(bars, fmt="%.2f", fontsize=9)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(places, [_TITLES[name] for name in results], fontsize=9)
        axes.set(
            title=f"{threads} thread{'s' * (threads > 1)}", ylabel="speed over the fastest peer"
        )
        axes.margins(y=0.12)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"Measured in float32 on {device}")
    figure.savefig(folder / "speed.png")

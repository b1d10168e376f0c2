"""Draws the figures of the HTML report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from autosched.db.summary import KernelResult
from autosched.devices.limits import Limits
from autosched.report.totals import speedup
from autosched.workloads.lines import parse_line

_MOST_BARS = 30


def heaviest(kernels: Sequence[KernelResult]) -> list[KernelResult]:
    return sorted((k for k in kernels if k.best_ms), key=lambda k: -k.count * (k.best_ms or 0))


def draw_times(kernels: Sequence[KernelResult]) -> Figure:
    """Draws each kernel's share of the time, and its speed over the default and the library."""
    timed = heaviest(kernels)
    total = sum(k.count * (k.best_ms or 0) for k in timed)
    shown = timed[:_MOST_BARS]
    figure = Figure(figsize=(11, 1.4 + 0.26 * len(shown)), layout="constrained")
    shares, speeds = figure.subplots(1, 2, sharey=True)
    rows = np.arange(len(shown))
    percents = [100 * k.count * (k.best_ms or 0) / total for k in shown]
    bars = shares.barh(rows, percents, color="tab:blue")
    shares.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    names = [f"{k.name} (x{k.count})" if k.count > 1 else k.name for k in shown]
    shares.set_yticks(rows, names, fontsize=8)
    shares.set(xlabel="% of the total time", ylim=(len(shown) - 0.4, -0.6))
    shares.margins(x=0.1)
    over_default = [(k.default_ms or np.nan) / (k.best_ms or 1) for k in shown]
    over_library = [speedup(kernel) or np.nan for kernel in shown]
    for shift, other, ratios, colour in (
        (-0.2, "default", over_default, "0.65"),
        (0.2, "library", over_library, "tab:orange"),
    ):
        if not np.isnan(ratios).all():
            speeds.barh(rows + shift, ratios, height=0.4, color=colour, label=f"over the {other}")
            speeds.legend(fontsize=8)
    speeds.axvline(1, color="black", linewidth=0.8)
    speeds.set(xlabel="speed of the tuned kernel; under 1, the other is faster")
    return figure


def draw_roofline(
    kernels: Sequence[KernelResult],
    limits: Limits | None,
    tf32_gflops: float | None = None,
    peak_gains: Mapping[str, float] | None = None,
) -> Figure:
    """Draws a further roof for each of `peak_gains`, which are over the peak in float32."""
    figure, axes = _log_axes("operations for each byte of its tensors", "GFLOPS")
    timed = heaviest(kernels)
    workloads = [parse_line(kernel.workload) for kernel in timed]
    intensities = np.array([workload.flops / workload.tensor_bytes for workload in workloads])
    gflops = np.array([kernel.gflops for kernel in timed])
    templates = [(kernel.schedule or {})["template"] for kernel in timed]
    winograd = np.array(["winograd" in name or "strassen" in name for name in templates])
    tf32 = np.array(["tf32" in template for template in templates])
    for chosen, label in (
        (~winograd & ~tf32, "tuned kernels"),
        (tf32, "TF32"),
        (winograd, "Winograd or Strassen, counted as if direct"),
    ):
        if chosen.any():
            axes.scatter(intensities[chosen], gflops[chosen], label=label, zorder=3)
    if limits:
        span = np.geomspace(min(intensities.min() / 2, 1), max(2 * intensities.max(), 100), 200)
        for rate, style, place in (
            (limits.memory_gb_per_s, "-", "memory"),
            (limits.cache_gb_per_s, "--", "the last cache"),
        ):
            roof = np.minimum(limits.gflops, rate * span)
            axes.plot(span, roof, style, color="0.3", label=f"limit from {place}")
        if tf32_gflops and tf32.any():
            roof = np.minimum(tf32_gflops, limits.cache_gb_per_s * span)
            axes.plot(span, roof, ":", color="0.3", label="limit in TF32")
        for precision, gain in (peak_gains or {}).items():
            roof = np.minimum(gain * limits.gflops, limits.cache_gb_per_s * span)
            axes.plot(span, roof, ":", label=f"predicted limit in {precision.upper()}")
    axes.legend(fontsize=8)
    return figure


def draw_predictions(pairs: Mapping[str, Sequence[tuple[float, float]]]) -> Figure:
    """Plots (predicted, measured) speeds over the default schedule's, by who predicted them."""
    figure, axes = _log_axes("predicted speed over the default", "measured speed over the default")
    for label, points in pairs.items():
        axes.scatter(*zip(*points, strict=True), s=8, alpha=0.4, linewidths=0, label=label)
    axes.axline((1, 1), (2, 2), color="black", linewidth=0.8)
    axes.legend(fontsize=8)
    return figure


def _log_axes(across: str, up: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    return figure, axes

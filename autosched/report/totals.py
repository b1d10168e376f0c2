"""Adds up a list of kernels, counting each as often as it appears."""

from collections.abc import Sequence

from autosched.db.summary import KernelResult
from autosched.measure.records import StopReason
from autosched.workloads.lines import parse_line


def total_ms(kernels: Sequence[KernelResult], field: str) -> float | None:
    """Returns the total of a time, or None if a kernel lacks it: a partial sum would flatter."""
    times = [getattr(kernel, field) for kernel in kernels]
    if not times or None in times:
        return None
    return float(sum(kernel.count * time for kernel, time in zip(kernels, times, strict=True)))


def speedup(kernel: KernelResult) -> float | None:
    """Returns its speed over the library's, unless a busy machine makes that meaningless."""
    if kernel.busy:
        return None
    return kernel.library_ms / kernel.best_ms if kernel.library_ms and kernel.best_ms else None


def losers(kernels: Sequence[KernelResult]) -> list[KernelResult]:
    """Returns the kernels on which the library is faster, the worst first."""
    slower = [kernel for kernel in kernels if (speedup(kernel) or 1) < 1]
    return sorted(slower, key=lambda kernel: speedup(kernel) or 1)


def compared_share(kernels: Sequence[KernelResult]) -> float | None:
    """Returns the share of the time that is in kernels with a speed over the library.

    A kernel that was never timed is predicted to run at the mean rate of the others.
    """
    timed = [kernel for kernel in kernels if kernel.best_ms]
    whole_ms = total_ms(timed, "best_ms")
    if not whole_ms:
        return None
    if len(timed) < len(kernels):
        whole_ms *= _flops(kernels) / _flops(timed)
    compared = [kernel for kernel in timed if speedup(kernel)]
    return (total_ms(compared, "best_ms") or 0) / whole_ms


def _flops(kernels: Sequence[KernelResult]) -> float:
    return sum(kernel.count * max(1, parse_line(kernel.workload).flops) for kernel in kernels)


def _proven_ms(kernels: Sequence[KernelResult], field: str) -> float:
    """Returns an opponent's total, in which a kernel from a busy machine is level at best."""
    total = 0.0
    for kernel in kernels:
        time = getattr(kernel, field)
        total += kernel.count * (min(time, kernel.best_ms or 0) if kernel.busy else time)
    return total


def totals(kernels: Sequence[KernelResult]) -> dict[str, float]:
    """Returns the totals under the metric names that runs are compared by, which never change."""
    tuned = total_ms(kernels, "best_ms")
    metrics = {
        "kernels": len(kernels),
        "total_trials": sum(kernel.trials for kernel in kernels),
        "total_tuned_ms": tuned,
        "kernels_slower_than_library": len(losers(kernels)),
        "kernels_converged": sum(kernel.converged for kernel in kernels),
        "kernels_not_reached": sum(k.stop_reason is StopReason.UNREACHED for k in kernels),
        "kernels_busy": sum(kernel.busy for kernel in kernels),
        "library_compared_share": compared_share(kernels),
    }
    for other in ("default", "library", "library_default"):
        time = total_ms(kernels, f"{other}_ms")
        metrics[f"total_{other}_ms"] = time
        if time and tuned:
            metrics[f"speedup_vs_{other}"] = _proven_ms(kernels, f"{other}_ms") / tuned
    return {name: value for name, value in metrics.items() if value is not None}

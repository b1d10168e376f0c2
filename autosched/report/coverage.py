"""The report that every compile prints."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console

from autosched.compilation import Compilation, KernelCoverage
from autosched.report.status import milliseconds
from autosched.report.tables import new_table


def print_coverage(kernels: Sequence[KernelCoverage], console: Console) -> None:
    measured = any(kernel.time_ms is not None for kernel in kernels)
    table = new_table(["kernel", "source"], ["count", "share", *["ms"] * measured])
    for kernel in sorted(kernels, key=lambda kernel: -(kernel.share or 0)):
        table.add_row(
            kernel.name,
            kernel.source,
            str(kernel.count),
            "-" if kernel.share is None else f"{kernel.share:.1%}",
            *[milliseconds(kernel.time_ms)] * measured,
            style="yellow" if kernel.tunable and kernel.source != "tuned" else None,
        )
    console.print(table)
    counts = Counter(kernel.source for kernel in kernels)
    shares = {s: sum(k.share or 0 for k in kernels if k.source == s) for s in counts}
    parts = ", ".join(f"{counts[s]} {s} ({shares[s]:.0%})" for s in sorted(counts, reverse=True))
    kind = "measured" if measured else "predicted"
    console.print(
        f"Kernels, with their {kind} share of the time: {parts or 'none'}.", soft_wrap=True
    )


def compile_summary(result: Compilation) -> list[str]:
    sentences = [f"Left unfused, as measured faster: {line}" for line in result.dropped_fusions]
    if times := result.times:
        ratio = times.library_ms / times.compiled_ms
        verdict = f"The model is {ratio:.2f}x as fast as {times.library}."
        sentences += [
            f"The outputs match {times.library} to a relative error of {times.relative_error:.1e}.",
            f"Measured: {times.tuned_ms:.3f} ms with the schedules that were looked up, "
            f"{times.default_ms:.3f} ms with the default ones, "
            f"{times.library_ms:.3f} ms in the library.",
            verdict if ratio >= 1 else f"{times.library} is faster, by {1 / ratio:.2f}x.",
        ]
    else:
        sentences.append("The library was neither checked nor timed.")
    on_gpu = "on tvm.cuda(), which needs libcudart.so.13 and an NVIDIA driver from 580 on"
    setting = f"with TVM_NUM_THREADS={result.threads}" if result.threads else on_gpu
    return [*sentences, f"Built for {result.device}. Run it {setting}"]

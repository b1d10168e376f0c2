"""Writes the report that every compile prints."""

import shlex
from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console

from autosched.compile.compilation import Accuracy, Compilation, KernelCoverage, ModelTimes
from autosched.measure.records import NEGLIGIBLE_SHARE
from autosched.report.tables import new_table
from autosched.report.text import counted, milliseconds
from autosched.system.output import printable


def print_coverage(kernels: Sequence[KernelCoverage], console: Console) -> None:
    measured = any(kernel.time_ms is not None for kernel in kernels)
    numbers = ["count", "share", "ms"] if measured else ["count", "share"]
    table = new_table(["kernel", "source"], numbers)
    for kernel in sorted(kernels, key=lambda kernel: -(kernel.share or 0)):
        share = "-" if kernel.share is None else f"{kernel.share:.1%}"
        cells = [kernel.name, kernel.source, str(kernel.count), share]
        if measured:
            cells.append(milliseconds(kernel.time_ms))
        table.add_row(*cells, style="yellow" if _is_worth_tuning(kernel) else None)
    console.print(table)
    groups = defaultdict[str, list[KernelCoverage]](list)
    for kernel in kernels:
        groups["generic" if kernel.is_generic else kernel.source].append(kernel)
    parts = ", ".join(
        f"{len(groups[group])} {group} ({_total_share(groups[group])})"
        for group in sorted(groups, reverse=True)
    )
    kind = "measured" if measured else "predicted"
    console.print(
        f"Kernels, with their {kind} share of the time: {parts or 'none'}.", soft_wrap=True
    )


def _is_worth_tuning(kernel: KernelCoverage) -> bool:
    return kernel.tunable and kernel.source != "tuned" and (kernel.share or 0) >= NEGLIGIBLE_SHARE


def _total_share(kernels: Sequence[KernelCoverage]) -> str:
    shares = [kernel.share for kernel in kernels if kernel.share is not None]
    return f"{sum(shares):.0%}" if shares else "not timed, and left out of the shares"


def generic_total(generic_ms: float, kernels_ms: float) -> str:
    return (
        f"Generic kernels, which cannot be tuned, take {generic_ms:.3f} ms: "
        f"{generic_ms / kernels_ms:.1%} of the kernels' time."
    )


def _check_summary(result: Compilation, times: ModelTimes) -> str:
    check = result.check
    if not result.checked:
        return f"The outputs could not be checked: {'; '.join(check.not_checked)}."
    reference = check.reference or times.library
    samples = counted(check.samples, f"{check.inputs} sample")
    if check.accuracy:
        sentence = _accuracy_summary(check.accuracy, reference, samples)
    else:
        sentence = (
            f"The outputs match {reference} to a relative error of {times.relative_error:.1e}, "
            f"on {samples}."
        )
    if check.used_float64:
        sentence += " Some values were judged by a run with its long sums in float64."
    if check.not_checked:
        sentence += f" Not checked: {'; '.join(check.not_checked)}."
    return sentence


def _accuracy_summary(accuracy: Accuracy, library: str, samples: str) -> str:
    theirs = "not finite" if accuracy.library_error is None else f"{accuracy.library_error:.1e}"
    sentence = (
        f"The error from {accuracy.reference} is {accuracy.error:.1e}, on {samples}. "
        f"That of {library} is {theirs} as it comes, and {accuracy.faithful_error:.1e} "
        "in float with the same rounding."
    )
    if accuracy.top1_agreement is not None:
        sentence += (
            f" Top-1 agreement with that reference is {accuracy.top1_agreement:.1%}, "
            f"and the library's is {accuracy.library_top1_agreement:.1%}."
        )
    return sentence


def _precision_summary(result: Compilation) -> str:
    narrow = [kernel for kernel in result.kernels if kernel.precision == result.precision]
    others = {kernel.precision for kernel in result.kernels} - {result.precision}
    products = sum(kernel.count for kernel in result.products)
    narrow_products = sum(k.count for k in result.products if k.precision == result.precision)
    return (
        f"{narrow_products} of {counted(products, 'product')} run in {result.precision}. "
        f"Kernels on {result.precision} tensors take {sum(k.share or 0 for k in narrow):.0%} "
        f"of the time, and the others are {' or '.join(sorted(others | {'float32'}))}."
    )


def _claim(result: Compilation, times: ModelTimes) -> str:
    if result.uncompared:
        return f"That library is {times.library}, so no speed is claimed: {result.uncompared}."
    if result.busy:
        return f"The machine was busy, so these times back no claim against {times.library}."
    ratio = times.library_ms / times.compiled_ms
    error = times.library_relative_error
    accuracy = "" if error is None else f" That has an error of {error:.1e}."
    if ratio >= 1:
        return f"The model is {ratio:.2f}x as fast as {times.library}.{accuracy}"
    return f"{times.library} is faster, by {1 / ratio:.2f}x.{accuracy}"


def compile_summary(result: Compilation) -> list[str]:
    sentences = [f"Left unfused, as measured faster: {line}" for line in result.dropped_fusions]
    if result.precision != "float32":
        sentences.append(_precision_summary(result))
    if result.is_graphed:
        sentences.append("Each call replays its launches as a CUDA graph.")
    elif result.graph_obstacle:
        sentences.append(f"Its kernels are launched one at a time, since {result.graph_obstacle}.")
    if times := result.times:
        sentences += [
            _check_summary(result, times),
            f"Measured: {times.tuned_ms:.3f} ms with the schedules that were looked up, "
            f"{times.default_ms:.3f} ms with the default ones, "
            f"{times.library_ms:.3f} ms in the library.",
        ]
        if result.generic_ms:
            sentences.append(generic_total(result.generic_ms, times.kernels_ms))
        sentences.append(_claim(result, times))
    else:
        sentences.append("The library was neither checked nor timed.")
    return [*sentences, *_library_summary(result)]


def _library_summary(result: Compilation) -> list[str]:
    library = printable(result.library)
    lines = [
        f"Wrote {library}, built for {result.device}:",
        *(f"  {line}" for line in str(result.signature).splitlines()),
        f"Call it with autosched.load_model({library!r}), or in plain TVM {result.how_to_run}",
    ]
    if bundle := result.bundle:
        folder = printable(bundle.folder)
        lines.append(f"Wrote the bundle {folder}. To build and run its example:")
        lines.append(f"  cd {shlex.quote(folder)} && {bundle.build_command} && ./example")
    return lines

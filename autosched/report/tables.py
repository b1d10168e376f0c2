"""Writes the table that `tune` prints, and holds what the other tables share."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from autosched.db.summary import KernelResult
from autosched.measure.records import COLD, NO_LIBRARY_KERNEL, Status, StopReason
from autosched.report.caveats import caveat_sentences, caveats
from autosched.report.text import milliseconds
from autosched.report.totals import compared_share, losers, speedup, total_ms, totals

_MOST_EMPTY_ROWS = 50
_FILE_WIDTH = 200


def plain_console(*, stderr: bool = False) -> Console:
    """Returns a console that prints users' text as it is, and does not fold lines for a file."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    return console


def print_results(
    kernels: Sequence[KernelResult], console: Console, *, nnfusion: bool = False
) -> None:
    console.print(_results_table(kernels, nnfusion=nnfusion))
    for sentence in summary(kernels) + caveat_sentences(kernels):
        console.print(sentence, soft_wrap=True)
    if nnfusion:
        quiet = [kernel for kernel in kernels if not kernel.busy]
        wins = sum(0 < (k.portable_ms or 0) < (k.replaced_ms or 0) for k in quiet)
        console.print(
            f"For NNFusion, the portable schedules of {wins} of {len(kernels)} kernels beat the "
            "library call that they would replace. `autosched export` writes those.",
            soft_wrap=True,
        )


def _results_table(kernels: Sequence[KernelResult], *, nnfusion: bool) -> Table:
    columns = {"default": "default_ms", "tuned": "best_ms", "library": "library_ms"}
    if _in_another_precision(kernels):
        columns["its default"] = "library_default_ms"
    if nnfusion:
        columns |= {"portable": "portable_ms", "replaces": "replaced_ms"}
    table = new_table(["kernel"], ["count", "trials", *columns, "speed", "GFLOPS"])
    unreached = [kernel for kernel in kernels if kernel.stop_reason is StopReason.UNREACHED]
    gathered = len(unreached) > _MOST_EMPTY_ROWS
    for kernel in kernels:
        if not (gathered and kernel.stop_reason is StopReason.UNREACHED):
            _add_kernel_row(table, kernel, columns.values())
    if gathered:
        count = sum(kernel.count for kernel in unreached)
        table.add_row(f"{len(unreached)} more (not reached)", str(count), "0", style="yellow")
    is_settled = not any(kernel.busy for kernel in kernels)
    speed = totals(kernels).get("speedup_vs_library") if is_settled else None
    table.add_section()
    table.add_row(
        "total",
        str(sum(kernel.count for kernel in kernels)),
        str(sum(kernel.trials for kernel in kernels)),
        *(milliseconds(total_ms(kernels, field)) for field in columns.values()),
        f"{speed:.2f}x" if speed else "-",
        style="bold",
    )
    return table


def _add_kernel_row(table: Table, kernel: KernelResult, time_fields: Iterable[str]) -> None:
    ratio = speedup(kernel)
    notes = caveats(kernel)
    unfinished = kernel.status is not Status.COMPLETED
    if unfinished and kernel.stop_reason is not StopReason.UNREACHED:
        notes.insert(0, kernel.status)
    table.add_row(
        f"{kernel.name} ({', '.join(notes)})" if notes else kernel.name,
        str(kernel.count),
        str(kernel.trials),
        *(milliseconds(getattr(kernel, field)) for field in time_fields),
        f"{ratio:.2f}x" if ratio else "-",
        f"{kernel.gflops:.1f}" if kernel.gflops else "-",
        style="yellow" if unfinished or kernel.busy or (ratio or 1) < 1 else None,
    )


def _in_another_precision(kernels: Sequence[KernelResult]) -> bool:
    """Tells whether the library, left to itself, rounds otherwise than one of these kernels."""
    return any(k.library_default_ms not in (None, k.library_ms) for k in kernels)


def _against_the_default_precision(compared: Sequence[KernelResult], tuned_ms: float) -> str:
    opening = "That is in the precision of each tuned kernel. In its default precision, the library"
    default_ms = total_ms(compared, "library_default_ms")
    if not default_ms:
        return f"{opening} was not timed on all of them."
    if default_ms < tuned_ms:
        return f"{opening} is faster than they are, by {tuned_ms / default_ms:.2f}x."
    return f"{opening} is slower than they are, by {default_ms / tuned_ms:.2f}x."


def _scope(kernels: Sequence[KernelResult], compared: int) -> str:
    """Returns the opening of a claim against the library: the share of time that it covers."""
    if compared == len(kernels):
        return "In total"
    share = compared_share(kernels) or 0
    percent = "under 1%" if share < 0.01 else f"{min(share, 0.99):.0%}"
    time = "time" if all(kernel.best_ms for kernel in kernels) else "predicted time"
    return f"For {percent} of the {time} ({compared} of {len(kernels)} kernels)"


def summary(kernels: Sequence[KernelResult]) -> list[str]:
    sentences = ["Times are in ms, measured on this machine. Speed is relative to the library."]
    compared = [kernel for kernel in kernels if speedup(kernel)]
    tuned = total_ms(compared, "best_ms")
    theirs = total_ms(compared, "library_ms")
    if tuned and theirs:
        library = " or ".join(dict.fromkeys(str(kernel.library) for kernel in compared))
        scope = _scope(kernels, len(compared))
        if tuned <= theirs:
            sentences.append(
                f"{scope}, the tuned kernels are {theirs / tuned:.2f}x as fast as {library}."
            )
        else:
            sentences.append(f"{scope}, {library} is faster, by {tuned / theirs:.2f}x.")
        if slower := losers(compared):
            names = ", ".join(f"{k.name} (by {1 / (speedup(k) or 1) - 1:.1%})" for k in slower)
            sentences.append(f"{library} is faster on {len(slower)} of {len(compared)}: {names}.")
        else:
            sentences.append(f"{library} is faster on none of them.")
        if _in_another_precision(compared):
            sentences.append(_against_the_default_precision(compared, tuned))
        if any(kernel.cache_mode == COLD for kernel in compared):
            sentences.append(
                "Winners were picked with cold weights. Beside the library, all times are warm."
            )
    if missing := sum(not speedup(kernel) and not kernel.busy for kernel in kernels):
        sentences.append(f"{missing} of {len(kernels)} kernels were not compared with the library.")
    if any(kernel.library == NO_LIBRARY_KERNEL for kernel in kernels):
        sentences.append(
            "The library does not offer some of them, such as fused formulas, as kernels of their "
            "own: `autosched compile` compares the whole model."
        )
    return sentences


def new_table(texts: Sequence[str], numbers: Sequence[str]) -> Table:
    table = Table(box=box.HORIZONTALS, pad_edge=False, collapse_padding=True)
    for heading in texts:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    return table

"""Writes the words and the table of a comparison, which the terminal and the page share."""

from itertools import groupby

from autosched.report.comparison import MARGIN, Change, Comparison
from autosched.report.text import escaped, milliseconds, table

COLUMNS = (
    "kernel",
    ">old ms",
    ">new ms",
    ">old default",
    ">new default",
    ">old library",
    ">new library",
    ">in ms",
    ">vs default",
    ">vs library",
    ">factor",
    ">limit",
    "finding",
)
METHOD = (
    "Each kernel has up to three views of its new time over its old: in ms, and with each time "
    "divided by that of the default schedule, or of the library, timed beside it. Its factor is "
    "the median of three views, or the smaller of two, so that the machine's drift does not count. "
    f"It is slower if the factor exceeds its limit: {1 + MARGIN:.2f}, plus twice the standard "
    "error of the samples."
)


def headline(found: Comparison) -> str:
    slower = f"{len(found.slower)} of {found.compared} kernels got slower beyond the noise."
    if not found.too_noisy:
        return slower
    noisy = f"{found.too_noisy} of {found.compared} kernels are too noisy to tell"
    remedy = "tune with --retime on a quiet machine to time them again."
    if found.slower:
        return f"{slower} {noisy}; {remedy}"
    others = " The others are no slower." if found.too_noisy < found.compared else ""
    return f"{noisy}; {remedy}{others}"


def by_machine(found: Comparison) -> list[tuple[str, list[Change]]]:
    groups = groupby(found.kernels, key=lambda change: change.machine)
    return [(machine, list(changes)) for machine, changes in groups]


def cells(change: Change) -> list[str]:
    """Returns the kernel's row, under COLUMNS."""
    times = [
        getattr(side, field) if side else None
        for field in ("ms", "default_ms", "library_ms")
        for side in (change.old, change.new)
    ]
    views = [change.views.get(view) for view in ("ms", "default", "library")]
    factors = [f"{x:.2f}x" if x else "-" for x in (*views, change.slowdown, change.limit)]
    return [change.name, *map(milliseconds, times), *factors, change.finding]


def remarks(change: Change) -> list[str]:
    """Returns the doubts about a kernel's finding, and what else differs between its timings."""
    old, new = change.old, change.new
    found = list(change.doubts)
    if old and new:
        if old.tvm_version and new.tvm_version and old.tvm_version != new.tvm_version:
            found.append(f"it was built by {old.tvm_version}, and now by {new.tvm_version}")
        if old.library_ms and new.library_ms and old.library != new.library:
            found.append(f"the library was {old.library}, and is now {new.library}")
    return found


def comparison_text(found: Comparison) -> str:
    parts = []
    for machine, changes in by_machine(found):
        lines = [escaped(machine), table(COLUMNS, [cells(change) for change in changes])]
        for change in changes:
            if said := remarks(change):
                lines.append(escaped(f"  {change.name}: {'; '.join(said)}."))
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, METHOD, _conclusion(found)])


def _conclusion(found: Comparison) -> str:
    lines = [headline(found)]
    for kernel in found.slower:
        lines.append(
            f"  {kernel.name} on {kernel.machine}: {kernel.slowdown:.2f}x without the drift, "
            f"from {kernel.old_ms:.4f} ms to {kernel.new_ms:.4f} ms"
        )
    return "\n".join(map(escaped, [*lines, *gaps(found)]))


def gaps(found: Comparison) -> list[str]:
    """Returns a sentence for each kind of kernel of which the comparison tells nothing."""
    sentences = []
    if found.missing:
        sentences.append(f"{len(found.missing)} have no current time in the new DB.")
    if same := sum(change.old == change.new for change in found.kernels):
        sentences.append(
            f"{same} of {found.compared} have the very same record in both DBs, "
            "so they were not timed again."
        )
    return sentences

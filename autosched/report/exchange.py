"""Writes what `import`, `export` and `suggest` print."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console

from autosched.formats.exports.outcome import ExportReport
from autosched.report.tables import new_table
from autosched.report.text import milliseconds
from autosched.search.suggestion import Suggestion

if TYPE_CHECKING:
    from autosched.formats.exports.metaschedule_db import DatabaseReport


def import_summary(report: Mapping[str, Any]) -> list[str]:
    def reasons(counts: Mapping[str, int], places: Mapping[str, str]) -> list[str]:
        ranked = sorted(counts.items(), key=lambda pair: -pair[1])
        return [
            f"  {count:>9,}  {why}" + (f" (first: {places[why]})" if places else "")
            for why, count in ranked
        ]

    devices = f" for {', '.join(report['devices'])}" if report["devices"] else ""
    lines = [
        f"Imported {report['imported']:,} records of {report['workloads']:,} workloads from "
        f"{report['files']:,} files{devices}.",
        f"{report['failures']:,} of them are failed trials. "
        f"{report['duplicates']:,} more were already in the DB.",
    ]
    if report["lossy"]:
        lines += [f"Lossy: {sum(report['lossy'].values()):,}", *reasons(report["lossy"], {})]
    return [
        *lines,
        f"Skipped: {sum(report['skipped'].values()):,}",
        *reasons(report["skipped"], report["first_skipped"]),
    ]


def print_database(database: "DatabaseReport", console: Console) -> None:
    table = new_table(["kernel", "exported"], ["ms"])
    for kernel in database.kernels:
        table.add_row(
            kernel.name,
            "yes" if kernel.entries else "no",
            milliseconds(kernel.time_ms),
            style="yellow" if kernel.reason else None,
        )
    console.print(table)
    held = sum(bool(kernel.entries) for kernel in database.kernels)
    lines = [f"Exported {held} of {len(database.kernels)} kernels for {database.device}."]
    for reason in dict.fromkeys(kernel.reason for kernel in database.kernels if kernel.reason):
        names = "; ".join(kernel.name for kernel in database.kernels if kernel.reason == reason)
        lines.append(f"The database does not hold the winner of {names}: {reason}.")
    for line in lines:
        console.print(line, markup=False, highlight=False, soft_wrap=True)


def print_export(export: ExportReport, console: Console) -> None:
    table = new_table(["kernel", "exported", "standing", "time is"], ["count", "ms", "library"])
    for kernel in export.kernels:
        table.add_row(
            kernel.name,
            "yes" if kernel.forms else "no",
            kernel.standing,
            kernel.origin or "-",
            str(kernel.count),
            *map(milliseconds, (kernel.time_ms, kernel.library_ms)),
            style=None if kernel.covered else "yellow",
        )
    console.print(table)
    covered = [kernel.covered for kernel in export.kernels if kernel.covered]
    layers = sum(kernel.count for kernel in export.kernels)
    lines = [
        f"Exported {len(covered)} of {len(export.kernels)} kernels ({sum(covered)} of {layers} "
        f"layers) for {export.device}, as {export.entries} entries. "
        "The others stay with the library."
    ]
    if export.entries:
        lines += [*export.hints, *export.notes]
    if export.commands:
        lines += ["Run NNFusion with:", *(f"  {command}" for command in export.commands)]
    for line in lines:
        console.print(line, soft_wrap=True)


def print_suggestions(suggestions: Sequence[Suggestion], console: Console) -> None:
    table = new_table(["kernel", "template", "knobs other than 1"], ["count", "predicted gain"])

    def add_row(name: str, schedule: Mapping[str, Any], count: str, gain: float) -> None:
        knobs = (f"{knob}={value}" for knob, value in schedule["knobs"].items() if value != 1)
        table.add_row(name, schedule["template"], " ".join(knobs), count, f"{gain:.2f}x")

    for kernel in suggestions:
        is_portable = kernel.portable == kernel.schedule
        name = f"{kernel.name}, also for NNFusion" if is_portable else kernel.name
        add_row(name, kernel.schedule, str(kernel.count), kernel.predicted_gain)
        if kernel.portable and kernel.portable_gain and not is_portable:
            add_row("  for NNFusion", kernel.portable, "", kernel.portable_gain)
    console.print(table)
    console.print(
        "These schedules, and their gains over the default ones, are predicted: none has run. "
        "`compile` and `export` use them only with --include-predicted.",
        soft_wrap=True,
    )

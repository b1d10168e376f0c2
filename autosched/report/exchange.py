"""What `import`, `export` and `suggest` print."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from autosched.report.status import milliseconds
from autosched.report.tables import new_table
from autosched.results import Export, Suggestion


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


def print_export(export: Export, console: Console) -> None:
    table = new_table(["kernel", "exported", "standing", "time is"], ["count", "ms", "library"])
    for kernel in export.kernels:
        table.add_row(
            kernel.name,
            "yes" if kernel.forms else "no",
            kernel.standing,
            kernel.origin or "-",
            str(kernel.count),
            *map(milliseconds, (kernel.time_ms, kernel.library_ms)),
            style=None if kernel.forms else "yellow",
        )
    console.print(table)
    exported = [kernel for kernel in export.kernels if kernel.forms]
    layers = [sum(kernel.count for kernel in kernels) for kernels in (exported, export.kernels)]
    sentences = [
        f"Exported {len(exported)} of {len(export.kernels)} kernels ({layers[0]} of {layers[1]} "
        "layers) "
        f"for {export.device}, as {export.entries} entries. The others stay with the library."
    ]
    if export.flags:
        sentences.append(f"Run NNFusion with: {export.flags}")
    if export.flags.endswith("true"):
        sentences.append(
            "The Add_Relu kernels add a bias by channel. If the model adds a whole tensor straight "
            "after a convolution, export with --add-form tensor."
        )
    for sentence in sentences:
        console.print(sentence, soft_wrap=True)


def print_suggestions(suggestions: Sequence[Suggestion], console: Console) -> None:
    table = new_table(["kernel", "template", "knobs other than 1"], ["count", "predicted gain"])
    for kernel in suggestions:
        knobs = " ".join(
            f"{name}={value}" for name, value in kernel.schedule["knobs"].items() if value != 1
        )
        table.add_row(
            kernel.name,
            kernel.schedule["template"],
            knobs,
            str(kernel.count),
            f"{kernel.predicted_gain:.2f}x",
        )
    console.print(table)
    console.print(
        "These schedules, and their gains over the default ones, are predicted: none has run. "
        "`compile` and `export` use them only with --include-predicted.",
        soft_wrap=True,
    )

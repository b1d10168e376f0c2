"""`autosched export`: selects kernels, writes them, and accounts for each one of the list."""

import logging
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autosched.db.lookup import Lookup
from autosched.errors import InputError
from autosched.formats.exports import nnfusion_db, text_files
from autosched.formats.exports.nnfusion_ops import MAIN, OSDI20, Operator, operators_of
from autosched.formats.exports.selection import Selected, Selector, Standing
from autosched.measure.cuda.cubins import kernels_of
from autosched.results import Export, ExportedKernel
from autosched.workloads.base import Workload

FORMATS = ("nnfusion", "nnfusion-osdi20", "nnfusion-json", "cuda")
ADD_FORMS = ("bias", "tensor")
_BRANCHES = {"nnfusion": MAIN, "nnfusion-osdi20": OSDI20}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportSettings:
    format: str
    output: Path
    include_unverified: bool = False
    add_form: str = "bias"

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise InputError(f"unknown format {self.format!r}; choose {', '.join(FORMATS)}")
        if self.add_form not in ADD_FORMS:
            raise InputError(
                f"unknown --add-form {self.add_form!r}; choose {' or '.join(ADD_FORMS)}"
            )

    def admits(self, selected: Selected) -> bool:
        unverified = self.include_unverified and selected.standing is Standing.UNVERIFIED
        # Predicted ones are selected only for a user who asks for them.
        return selected.standing in (Standing.WINNER, Standing.PREDICTED) or unverified


def export(lookup: Lookup, counts: Mapping[Workload, int], settings: ExportSettings) -> Export:
    device = lookup.machine.device.name
    if settings.format != "cuda":
        return _to_nnfusion(lookup, counts, settings)
    chosen = list(map(Selector(lookup, portable=False).select, counts))
    admitted = list(filter(settings.admits, chosen))
    text_files.write_cuda_files(settings.output, device, admitted)
    kernels = [_account(s, counts[s.workload], ["cuda"] * settings.admits(s)) for s in chosen]
    return Export(device, kernels, len(admitted), "")


def _to_nnfusion(
    lookup: Lookup, counts: Mapping[Workload, int], settings: ExportSettings
) -> Export:
    selector, device, kernels = Selector(lookup, portable=True), lookup.machine.device.name, []
    chosen: dict[Operator, Selected] = {}
    for workload, count in counts.items():
        forms = operators_of(workload, adds_bias=settings.add_form == "bias")
        chosen |= {form: selector.select(form.workload) for form in forms if form not in chosen}
        own = next(
            (form for form in forms if form.workload == workload), forms[0] if forms else None
        )
        selected = chosen[own] if own else Selected(workload, Standing.INEXPRESSIBLE)
        written = [form.op_type for form in forms if settings.admits(chosen[form])]
        kernels.append(_account(selected, count, written, workload))

    entries = [
        nnfusion_db.Entry(form, kernels_of(selected.program)[0], selected.time_ms or 0)
        for form, selected in chosen.items()
        if settings.admits(selected) and selected.program
    ]
    if branch := _BRANCHES.get(settings.format):
        entries = _unambiguous(entries, list(chosen), branch)
        losers = [form for form, selected in chosen.items() if selected.standing is Standing.LOSER]
        merged = nnfusion_db.merge(settings.output, branch, device, entries, losers)
        if merged.replaced:
            _log.warning(
                "replaced %d rows that another tool wrote for the same kernels", merged.replaced
            )
        if merged.still_overriding:
            _log.warning(
                "%d rows that another tool wrote still override the library, "
                "on kernels where it beat ours",
                merged.still_overriding,
            )
    else:
        text_files.write_kernel_json(settings.output, entries)
    fix = "true" if settings.add_form == "bias" else "false"
    flags = f"-fproduct_name={shlex.quote(device)} -fpattern_substitution=true -fbiasadd_fix={fix}"
    return Export(device, kernels, len(entries), flags)


def _unambiguous(
    entries: list[nnfusion_db.Entry], listed: list[Operator], branch: str
) -> list[nnfusion_db.Entry]:
    """osdi20 joins sizes with nothing, so 11x1 and 1x11 would get each other's kernel."""
    named = Counter(operator.identifier(branch) for operator in listed)
    kept = [entry for entry in entries if named[entry.operator.identifier(branch)] == 1]
    for entry in entries:
        if entry not in kept:
            _log.warning(
                "left out %s: another kernel of the list has the same identifier",
                entry.operator.workload.line,
            )
    return kept


def _account(
    selected: Selected, count: int, forms: list[str], listed: Workload | None = None
) -> ExportedKernel:
    workload = listed or selected.workload
    return ExportedKernel(
        workload.line,
        workload.name,
        count,
        forms,
        selected.standing.value,
        selected.origin,
        selected.time_ms,
        selected.library_ms,
    )

"""Carries out `autosched export`: selects kernels, writes them, and accounts for each one."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from autosched.backends.registry import CUDA
from autosched.db.graphs import graphs_in
from autosched.formats.exports import cuda_files, kernel_json, nnfusion_advice, nnfusion_db
from autosched.formats.exports.kernel_source import sources_of
from autosched.formats.exports.nnfusion_plan import ExportPlan
from autosched.formats.exports.outcome import ExportedKernel, ExportReport
from autosched.formats.exports.selection import Selected, Selector, Standing
from autosched.formats.exports.settings import CUDA_FILES, KERNEL_JSON, ExportSettings
from autosched.lookup.choose import Lookup
from autosched.workloads.base import Workload
from autosched.workloads.uses import ModelGraph

_log = logging.getLogger(__name__)


def export(
    lookup: Lookup,
    counts: Mapping[Workload, int],
    settings: ExportSettings,
    graph: ModelGraph | None = None,
) -> ExportReport:
    """Exports these kernels. Without `graph`, the DB says which models they came from."""
    constraint = None if settings.format == CUDA_FILES else CUDA.export_constraint
    selector = Selector(lookup, constraint)
    if settings.format == CUDA_FILES:
        result = _to_cuda_files(lookup, selector, counts, settings)
    else:
        graphs = [graph] if graph else _graphs_behind(lookup, counts)
        result = _to_nnfusion(lookup, ExportPlan(selector, counts, graphs, settings), settings)
    left_out = {
        workload: Standing(kernel.standing)
        for workload, kernel in zip(counts, result.kernels, strict=True)
        if not kernel.covered
    }
    return replace(result, hints=_hints(left_out, selector, settings))


def _to_cuda_files(
    lookup: Lookup, selector: Selector, counts: Mapping[Workload, int], settings: ExportSettings
) -> ExportReport:
    device = lookup.machine.device.name
    chosen = [selector.select(workload) for workload in counts]
    admitted = list(filter(settings.admits, chosen))
    cuda_files.write_cuda_files(settings.output, device, admitted)
    kernels = []
    for selected, (workload, count) in zip(chosen, counts.items(), strict=True):
        if settings.admits(selected):
            kernels.append(_account(workload, count, selected, forms=["cuda"], covered=count))
        else:
            kernels.append(_account(workload, count, selected, forms=[], covered=0))
    return ExportReport(device, kernels, entries=len(admitted))


def _graphs_behind(lookup: Lookup, counts: Mapping[Workload, int]) -> list[ModelGraph]:
    """Returns the models whose kernels this device has, and of which some are to be exported."""
    assert lookup.store
    recorded = {workload.base_op for workload in lookup.records}
    wanted = {workload.base_op for workload in counts}
    graphs = graphs_in(lookup.store.connection)
    return [graph for graph in graphs if graph.listed <= recorded and graph.listed & wanted]


def _to_nnfusion(lookup: Lookup, plan: ExportPlan, settings: ExportSettings) -> ExportReport:
    gpu = lookup.machine.device
    entries = [
        nnfusion_db.Entry(operator, sources_of(selected.program)[0], selected.time_ms or 0)
        for operator, selected in plan.written.items()
        if selected.program
    ]
    if settings.format == KERNEL_JSON:
        kernel_json.write_kernel_json(settings.output, entries)
    else:
        _merge(gpu.name, entries, plan, settings)
    for warning in plan.warnings:
        _log.warning("%s", warning)
    kernels = [
        _account(workload, count, plan.own(workload), plan.forms(workload), plan.covered[workload])
        for workload, count in plan.counts.items()
    ]
    if not entries:
        return ExportReport(gpu.name, kernels, entries=0)
    return ExportReport(
        gpu.name,
        kernels,
        entries=len(entries),
        flags=nnfusion_advice.flags(gpu, settings),
        commands=nnfusion_advice.commands(gpu, plan.graphs, settings),
        notes=nnfusion_advice.notes(list(plan.written), plan.graphs, settings),
    )


def _merge(
    device: str, entries: Sequence[nnfusion_db.Entry], plan: ExportPlan, settings: ExportSettings
) -> None:
    merged = nnfusion_db.merge(
        settings.output,
        settings.branch,
        device,
        entries,
        losers=plan.losers,
        is_unsafe=plan.is_unsafe,
    )
    if merged.withdrawn:
        _log.warning(
            "withdrew %d rows of earlier exports, which could give wrong results with these flags",
            merged.withdrawn,
        )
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


def _hints(
    left_out: Mapping[Workload, Standing], selector: Selector, settings: ExportSettings
) -> list[str]:
    """Says what would export the kernels that were left out."""
    standings = set(left_out.values())
    untuned = [workload for workload, standing in left_out.items() if standing is Standing.UNTUNED]
    hints = []
    if Standing.UNVERIFIED in standings:
        hints.append("--include-unverified adds those that were never compared with the library.")
    if any(map(selector.has_prediction, untuned)):
        hints.append("--include-predicted adds the schedules from `suggest`, which never ran.")
    if Standing.TRANSPOSABLE in standings:
        hints.append(
            "--assume-untransposed adds the Dots that a transposed product would get too. Pass it "
            "only if the model has no Gemm with transA or transB, as PyTorch's Linear has."
        )
    if Standing.OTHER_FORM in standings:
        hints.append("--add-form tensor adds the Add_Relu kernels that the model needs.")
    if standings & {Standing.UNTUNED, Standing.UNVERIFIED, Standing.LOSER}:
        aim = "" if settings.format == CUDA_FILES else " --nnfusion"
        hints.append(f"`autosched tune --target cuda{aim}` on this GPU searches for more winners.")
    if not hints and standings and settings.format != CUDA_FILES:
        hints.append("--format cuda also takes the kernels that NNFusion cannot use.")
    return hints


def _account(
    workload: Workload, count: int, selected: Selected, forms: list[str], covered: int
) -> ExportedKernel:
    return ExportedKernel(
        workload=workload.line,
        name=workload.name,
        count=count,
        forms=forms,
        standing=selected.standing.value,
        origin=selected.origin,
        time_ms=selected.time_ms,
        library_ms=selected.library_ms,
        covered=covered,
    )

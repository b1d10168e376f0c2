"""Writes the HTML page of `autosched report`, which needs no other file and runs no script."""

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from autosched.backends.registry import spaces_for
from autosched.costmodel.estimate import default_cycles, estimated_cycles
from autosched.db.inputs import StoredInput
from autosched.db.store import IMPORTED, Store
from autosched.db.summary import KernelResult
from autosched.devices.machine import Machine
from autosched.devices.precision import LOOSEST
from autosched.measure.records import Trial
from autosched.report import charts, comparison_text
from autosched.report.by_input import InputResults, MachineResults, results_by_input
from autosched.report.caveats import caveat_sentences, caveats
from autosched.report.comparison import Comparison
from autosched.report.convergence import draw_convergence
from autosched.report.curves import kernel_curve
from autosched.report.status import INPUT_COLUMNS, input_cells
from autosched.report.tables import summary
from autosched.report.text import date, milliseconds
from autosched.report.totals import speedup, total_ms
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import space_of
from autosched.workloads.lines import parse_line

# The heaviest kernels, for the figures that show single trials.
_CHARTED_KERNELS = 64
_MOST_POINTS = 2000
_FAILURES = "AND outcome NOT IN ('ok', 'cut') GROUP BY outcome, detail"


def render_page(
    store: Store,
    selected: Sequence[StoredInput],
    old_db: Path | None,
    comparison: Comparison | None,
) -> str:
    """Returns the page for the selected inputs, or with none selected for the whole DB."""
    machines = results_by_input(store, selected)
    sections = [
        section
        for results in machines
        for section in _sections(store, results, earlier_versions=bool(selected))
    ]
    return _template().render(
        db=store.connection.path.name,
        written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        inputs=[found for results in machines for found in results.inputs],
        charted={section["input"].input.id for section in sections if section["input"]},
        sections=sections,
        old_db=old_db,
        comparison=comparison,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "ms": milliseconds,
        "date": date,
        "speedup": speedup,
        "caveats": caveats,
        "input_cells": input_cells,
    }
    environment.globals |= {"compared": comparison_text, "INPUT_COLUMNS": INPUT_COLUMNS}
    return environment.get_template("page.html")


def _sections(
    store: Store, results: MachineResults, *, earlier_versions: bool
) -> Iterator[dict[str, Any]]:
    """Yields a section for each input, and one for the kernels that none of those lists."""
    shown = set[str]()
    for found in results.inputs:
        if found.kernels and (earlier_versions or not found.input.superseded):
            shown.update(found.input.counts)
            yield _section(store, results.machine, found.kernels, found, adds_up=True)
    if others := [kernel for kernel in results.kernels if kernel.workload not in shown]:
        yield _section(store, results.machine, others, None, adds_up=not results.inputs)


def _section(
    store: Store,
    machine: Machine,
    kernels: Sequence[KernelResult],
    found: InputResults | None,
    *,
    adds_up: bool,
) -> dict[str, Any]:
    """Returns what the page shows of these kernels.

    `adds_up` tells whether they belong together, so that a total means something.
    """
    ids = store.kernels(machine)
    timed = charts.heaviest(kernels)
    untimed = [kernel for kernel in kernels if not kernel.best_ms]
    measured = [kernel for kernel in kernels if kernel.origin != IMPORTED]
    limits = machine.device.stated_limits or store.limits(machine)
    tf32_gflops = machine.device.tf32_gflops
    figures = {}
    if timed:
        figures["roofline"] = charts.draw_roofline(
            timed, limits, tf32_gflops, _peak_gains(machine, timed)
        )
    if timed and adds_up:
        figures["times"] = charts.draw_times(timed)
    searched = charts.heaviest(measured)
    if searched and adds_up:
        curves = [vars(k) | {"curve": kernel_curve(store, ids[k.workload], k)} for k in searched]
        figures["convergence"] = draw_convergence(curves)
    trials = {k.workload: store.trials(ids[k.workload]) for k in searched[:_CHARTED_KERNELS]}
    if predictions := _predictions(machine, trials):
        figures["predictions"] = charts.draw_predictions(predictions)
    claims = summary(measured)[1:] if adds_up else []
    return {
        "machine": machine,
        "input": found,
        "adds_up": adds_up,
        "kernels": [*timed, *untimed],
        "timed": len(timed),
        "listed": len(found.input.counts) if found else len(kernels),
        "total_ms": total_ms(timed, "best_ms") if adds_up else None,
        "sentences": claims + caveat_sentences(kernels),
        "imported": len(kernels) - len(measured),
        "limits": limits,
        "tf32_gflops": tf32_gflops,
        "figures": {name: _as_image(figure) for name, figure in figures.items()},
        "failures": _failures(store, ids, kernels),
    }


def _peak_gains(machine: Machine, kernels: Sequence[KernelResult]) -> dict[str, float]:
    """Returns, for INT8 and BF16, the most that any winner's instruction gains over float32."""
    gains: dict[str, float] = {}
    for kernel in kernels:
        workload = parse_line(kernel.workload)
        if workload.is_float32 or not kernel.schedule:
            continue
        schedule = Schedule.of(**kernel.schedule)
        space = space_of(schedule, spaces_for(workload, machine.allowing(LOOSEST)))
        if space and schedule in space and (gain := space.peak_gain(schedule)) > 1:
            gains[workload.precision] = max(gain, gains.get(workload.precision, 1))
    return gains


def _predictions(
    machine: Machine, trials: Mapping[str, Mapping[int, Trial]]
) -> dict[str, list[tuple[float, float]]]:
    """Returns (predicted, measured) speeds, by who predicted them.

    A sampler with no model stores no prediction, so the analytical estimate stands in.
    """
    pairs = defaultdict(list)
    timed = [(line, t, t.ratio) for line, own in trials.items() for t in own.values() if t.ratio]
    stride = len(timed) // _MOST_POINTS + 1
    for line, trial, ratio in timed[::stride]:
        if trial.predicted_ratio:
            pairs["the cost model, before the trial"].append((1 / trial.predicted_ratio, 1 / ratio))
            continue
        workload = parse_line(line)
        for space in spaces_for(workload, machine.allowing(LOOSEST)):
            if space.template == trial.schedule.template:
                cycles = estimated_cycles(space, space.points([trial.schedule]))[0]
                gain = default_cycles(workload, machine) / cycles
                pairs["the analytical estimate"].append((gain, 1 / ratio))
    return pairs


def _failures(
    store: Store, ids: Mapping[str, int], kernels: Sequence[KernelResult]
) -> list[dict[str, Any]]:
    counts = Counter[tuple[str, str]]()
    examples: dict[tuple[str, str], str] = {}
    for kernel in kernels:
        records = store.of_origin(kernel.origin)
        rows = records.select("outcome, detail, count(*)", ids[kernel.workload], _FAILURES)
        for outcome, detail, count in rows:
            counts[kernel.origin, outcome] += count
            examples.setdefault((kernel.origin, outcome), f"{kernel.name}: {detail}")
    return [
        {"origin": origin, "cause": cause, "count": count, "example": examples[origin, cause]}
        for (origin, cause), count in counts.most_common()
    ]


def _as_image(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"

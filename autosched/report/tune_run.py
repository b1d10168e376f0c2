"""Describes a tune to MLflow: a parent run, and a child run for each kernel."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from autosched.db import runs
from autosched.db.store import Store
from autosched.db.summary import KernelResult, summarize
from autosched.measure.records import Status, Trial
from autosched.report.caveats import caveat_sentences, caveats
from autosched.report.curves import Point, kernel_curve, total_curve
from autosched.report.totals import totals

MOST_CHILD_RUNS = 48  # It applies only to a tune with a time budget.

_METRICS = ("trials", "best_ms", "default_ms", "library_ms", "library_default_ms", "gflops")
_COLUMNS = ("name", "count", "status", *_METRICS, "workload", "stop_reason", "busy")
_PARAMETERS = ("workload", "count", "library", "stop_reason", "busy", "cache_mode", "tvm_version")
_DRAWN = ("name", "count", "best_ms", "default_ms", "library", "library_ms", "busy")
_ENDINGS = {Status.COMPLETED: "FINISHED", Status.FAILED: "FAILED"}


def describe_tune(
    store: Store,
    kernels: Sequence[int],
    new_trials: Sequence[Trial],
    parameters: Mapping[str, Any],
    started: float,
    ending: str,
) -> dict[str, Any]:
    """Returns the run as mlflow_writer.py takes it. Its name is that of its samplers alone."""
    search_s = time.time() - started
    results = summarize(store, kernels)
    sampler_of = runs.samplers(store.connection)
    curves = []
    makers = []
    with store.connection.transaction("DEFERRED"):
        for kernel, result in zip(kernels, results, strict=True):
            curves.append(kernel_curve(store, kernel, result))
            makers.append(_makers(store.in_mode(result.cache_mode), kernel, sampler_of))
    drawn = [
        {name: getattr(result, name) for name in _DRAWN} | {"curve": curve}
        for result, curve in zip(results, curves, strict=True)
    ]
    all_makers = sum(makers, Counter[str]())
    earlier = max(0, all_makers.total() - len(new_trials))
    parent_parameters = _credited(parameters, all_makers)
    continuation = " retimed" if parameters.get("retime") else " resumed"
    failed = ending == "FINISHED" and any(result.status is Status.FAILED for result in results)
    heaviest = sorted(range(len(results)), key=lambda index: -_weight_ms(results[index]))
    if parameters.get("time_budget_s"):
        del heaviest[MOST_CHILD_RUNS:]
    children = [
        _child(results[index], curves[index], _credited(parameters, makers[index]))
        for index in sorted(heaviest)
    ]
    return {
        "name": parent_parameters["sampler"] + (continuation if earlier else ""),
        "started": started,
        "ending": "FAILED" if failed else ending,
        "tags": _description(results, all_makers, earlier, len(children)),
        "parameters": parent_parameters,
        "metrics": totals(results) | _effort(new_trials, earlier, search_s),
        "curves": {"best_so_far_total_ms": total_curve(drawn)},
        "table": _table(results),
        "kernels": drawn,
        "children": children,
    }


def _makers(store: Store, kernel: int, sampler_of: Mapping[int, str]) -> Counter[str]:
    """Counts the kernel's trials by the sampler that proposed them."""
    makers = Counter[str]()
    for run, count in store.select("run_id, count(*)", kernel, "GROUP BY run_id"):
        makers[sampler_of.get(run, "unknown")] += count
    return makers


def _credited(parameters: Mapping[str, Any], makers: Counter[str]) -> dict[str, Any]:
    requested = parameters["sampler"]
    sampler = "+".join(sorted(makers)) or requested
    return {**parameters, "sampler": sampler, "requested_sampler": requested}


def _weight_ms(result: KernelResult) -> float:
    return result.count * (result.best_ms or 0)


def _effort(new_trials: Sequence[Trial], earlier: int, search_s: float) -> dict[str, float | None]:
    return {
        "search_s": search_s,
        "new_trials": len(new_trials),
        "earlier_trials": earlier,
        "failed_trials": sum(trial.ratio is None for trial in new_trials),
        "seconds_per_trial": search_s / len(new_trials) if new_trials else None,
    }


def _description(
    results: Sequence[KernelResult], makers: Counter[str], earlier: int, children: int
) -> dict[str, str]:
    sentences = caveat_sentences(results)
    if earlier:
        shares = ", ".join(f"{count:,} by {name}" for name, count in makers.most_common())
        sentences.append(
            f"Its figures rest on {makers.total():,} trials ({shares}), "
            f"of which other runs made {earlier:,}."
        )
    if len(results) > children:
        sentences.append(
            f"Only the {children} kernels that take the most time have runs of their own. "
            f"results.json lists all {len(results):,}."
        )
    return {"mlflow.note.content": " ".join(sentences)} if sentences else {}


def _table(results: Sequence[KernelResult]) -> dict[str, list[Any]]:
    table = {name: [getattr(result, name) for result in results] for name in _COLUMNS}
    table["caveats"] = [", ".join(caveats(result)) for result in results]
    table["schedule"] = [result.schedule and json.dumps(result.schedule) for result in results]
    return table


def _child(
    result: KernelResult, curve: Sequence[Point], parameters: Mapping[str, Any]
) -> dict[str, Any]:
    schedule = result.schedule or {"knobs": {}}
    return {
        "name": result.name,
        "ending": _ENDINGS.get(result.status, "KILLED"),
        "parameters": {
            **parameters,
            **{name: getattr(result, name) for name in _PARAMETERS},
            **{f"knob.{name}": value for name, value in schedule["knobs"].items()},
            "kernel": result.name,
            "template": schedule.get("template"),
            "template_version": schedule.get("version"),
        },
        "metrics": {
            **{name: getattr(result, name) for name in _METRICS},
            **{f"{stage}_ms": ms for stage, ms in result.stages_ms.items()},
        },
        "curves": {"best_so_far_ms": [(point.step, point.ms) for point in curve]},
    }

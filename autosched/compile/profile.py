"""Times each kernel inside its model, beside its tuned time and limit, for `autosched profile`."""

import logging
from pathlib import Path
from typing import Any

import onnx

from autosched.backends.registry import backend_of
from autosched.compile.build import build_model
from autosched.compile.compilation import ModelProfile, ProfiledKernel
from autosched.compile.coverage import cover
from autosched.compile.guard.random_samples import DISTRIBUTIONS, RandomSamples
from autosched.compile.guard.running import Running
from autosched.compile.guard.sizes import Sizes, SizeSearch, sizes_at, sizes_text
from autosched.compile.memory import refuse_oversized
from autosched.compile.rewrite import Rewriter
from autosched.devices.limits import Limits
from autosched.devices.target import Target
from autosched.errors import AutoschedError
from autosched.graph.onnx.dimensions import ranges_of
from autosched.graph.onnx.file import Shapes, load_model
from autosched.graph.onnx.importer import to_relax
from autosched.lookup.choose import Choice, Lookup, Source, open_lookup
from autosched.measure.timing import interleave, steady_times, timer_of
from autosched.workloads.ranges import TYPICAL

_TIMING_S = 3.0
_LEAST_ROUNDS = 7
_NS_PER_MS = 1e6

_log = logging.getLogger(__name__)


def profile_onnx(path: Path, target: Target, db: Path, shapes: Shapes) -> ModelProfile:
    machine = target.machine
    backend = backend_of(machine)
    runtime = backend.model_runtime(target)
    model = load_model(path, shapes)
    module = to_relax(path, model)
    refuse_oversized(path, module, here=True)
    with open_lookup(db, machine) as lookup:
        rewritten = Rewriter(module, lookup).rewrite(lookup.choose)
        tuned_ms = {w.line: _tuned_ms(choice, lookup) for w, choice in rewritten.choices.items()}
    executable = build_model(rewritten.module, backend.model_builder(machine))
    running = _running(executable, model, runtime.device)
    profiler = running.profiler([*rewritten.owners, *rewritten.generic], runtime.stopwatch())
    timers = {"model": timer_of(running.run), "kernels": profiler.time}
    rounds = interleave(timers, _TIMING_S, _LEAST_ROUNDS)
    if rounds.busy:
        _log.warning("other work was using the cores, so these times may be off")
    times = steady_times(rounds)
    limits = runtime.limits()

    weights = sum(
        count * _weight_bytes(rewritten.choices[w]) for w, count in rewritten.counts.items()
    )
    cold = not runtime.caches_weights(weights)
    bounds = {w.line: _bound(choice, limits, cold) for w, choice in rewritten.choices.items()}
    kernels = []
    for kernel in cover(rewritten, profiler.function_ms(times["kernels"])):
        limit_ms, bound = bounds.get(kernel.workload, (None, None))
        kernels.append(
            ProfiledKernel(
                workload=kernel.workload,
                name=kernel.name,
                count=kernel.count,
                source=kernel.source,
                schedule=kernel.schedule,
                model_ms=(kernel.time_ms or 0) / kernel.count,
                tuned_ms=tuned_ms.get(kernel.workload),
                limit_ms=limit_ms,
                bound=bound,
            )
        )
    return ModelProfile(
        kernels=kernels,
        device=machine.device.name,
        threads=machine.threads,
        model_ms=times["model"],
        kernels_ms=times["kernels"],
        limits=limits,
    )


def _running(executable: Any, model: onnx.ModelProto, device: Any) -> Running:
    """Returns the model with the first random inputs that it accepts, at its typical sizes."""
    maker = RandomSamples(model)
    dimensions = ranges_of(model)
    causes = []

    def running_at(sizes: Sizes) -> Running | None:
        for sample in maker.at(sizes).attempts(DISTRIBUTIONS[0]):
            try:
                running = Running(executable, sample.inputs, device)
                running.run()
            except Exception as error:  # TVM raises the type that the failed check names.
                causes.append(" ".join(str(error).split())[:300])
            else:
                return running
        return None

    search = SizeSearch(dimensions, accepts=lambda sizes: running_at(sizes) is not None)
    for sizes in search.attempts(sizes_at(dimensions, TYPICAL)):
        if running := running_at(sizes):
            if sizes:
                _log.warning("the times are for %s", sizes_text(sizes))
            return running
    raise AutoschedError(
        f"the model fails on random inputs, so it cannot be profiled: {causes[-1]}"
    )


def _tuned_ms(choice: Choice, lookup: Lookup) -> float | None:
    if not lookup.store or choice.source is not Source.TUNED:
        return None
    found = lookup.store.verdict(lookup.records[choice.source_workload or choice.space.workload])
    return found[0].tuned_ms if found else None


def _weight_bytes(choice: Choice) -> float:
    _, weight_bytes = choice.space.executed_work(choice.schedule)
    return weight_bytes


def _bound(choice: Choice, limits: Limits, cold: bool) -> tuple[float, str]:
    """Returns the least milliseconds that this kernel's algorithm can take, and what sets them."""
    workload = choice.space.workload
    flops, weight_bytes = choice.space.executed_work(choice.schedule)
    memory_ns = weight_bytes / (limits.memory_gb_per_s if cold else limits.cache_gb_per_s)
    on_tensor_cores = choice.space.precision.tf32
    gflops = choice.space.machine.device.tf32_gflops if on_tensor_cores else limits.gflops
    bounds = {
        "arithmetic": flops / (gflops * choice.space.peak_gain(choice.schedule)),
        "memory": memory_ns + workload.activation_bytes / limits.cache_gb_per_s,
    }
    cause = max(bounds, key=bounds.__getitem__)
    return bounds[cause] / _NS_PER_MS, cause

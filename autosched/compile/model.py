"""Compiles an ONNX file to a shared library that plain TVM loads, for `autosched compile`."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from autosched.backends.models import ModelBuilder, ModelRuntime
from autosched.backends.registry import backend_of
from autosched.compile.advice import compile_warnings, tuning_advice
from autosched.compile.build import build_model, build_models
from autosched.compile.bundle.folder import build_command, refuse_impossible, staged_bundle
from autosched.compile.compilation import Bundle, Check, Compilation, ModelTimes
from autosched.compile.coverage import NotTunedError, cover
from autosched.compile.describe import describe_model
from autosched.compile.guard import decisions
from autosched.compile.guard.accuracy import AccuracyGuard
from autosched.compile.guard.check import Candidate, Guard
from autosched.compile.guard.opponent import find_rival
from autosched.compile.guard.overflow import refuse_overflow
from autosched.compile.guard.running import Running, as_arrays
from autosched.compile.guard.sample import Arrays, Sample
from autosched.compile.guard.sample_file import read_samples
from autosched.compile.launch_graph import graph_obstacle, is_graphed
from autosched.compile.link import find_linker, link
from autosched.compile.memory import refuse_oversized
from autosched.compile.rewrite import Rewriter, Rewritten
from autosched.compile.running_tune import beside_any_tune
from autosched.db.connection import Connection
from autosched.db.decisions import decision_key, recall_decision, record_decision
from autosched.devices.precision import Precision, Products
from autosched.devices.target import Target
from autosched.errors import AutoschedError, InputError
from autosched.graph.onnx.file import Shapes, load_model
from autosched.graph.onnx.importer import refuse_serial_operators, to_relax
from autosched.graph.onnx.qdq import has_quantized_weights, is_quantized
from autosched.lookup.choose import Choice, Lookup, default_choice, open_lookup
from autosched.measure.timing import Rounds, Timer, interleave, steady_times, timer_of
from autosched.system.output import staged_file
from autosched.workloads.base import Workload
from autosched.workloads.elements import HALF_STEPS, PRECISIONS
from autosched.workloads.quantized import Quantized
from autosched.workloads.tensor import FLOAT16, INT8

_TIMING_S = 3.0
_LEAST_ROUNDS = 7
_FAST_ALGORITHMS = ". Winograd's and Strassen's kernels round more: try --no-winograd"

_log = logging.getLogger(__name__)


def compile_onnx(
    path: Path,
    output: Path,
    target: Target,
    db: Path,
    shapes: Shapes,
    *,
    strict: bool,
    check: bool,
    tune_command: str,
    predicted: bool = False,
    inputs: Path | None = None,
    bundle: Path | None = None,
) -> Compilation:
    """Writes the library. `tune_command` is named where tuning would help.

    Only a local target can be checked, but for the range of FP16. `inputs` holds samples for that
    check. `bundle` is a folder for all that a C program needs.
    """
    machine = target.machine
    checks_range = check and machine.precision.products is Products.FP16
    if inputs and not (checks_range or (check and target.is_local)):
        cause = "--no-check skips it" if target.is_local else f"it cannot run here for {machine}"
        raise InputError(f"--inputs is for the check, and {cause}; leave out one of the two flags")
    builder = backend_of(machine).model_builder(machine)
    if bundle:
        refuse_impossible(bundle, builder)
    model = load_model(path, shapes)
    linker = find_linker(builder.host)
    if output.suffix != ".so":
        raise InputError(f"the output {output} must be a file whose name ends in .so")
    if not builder.runs_serial_functions:
        refuse_serial_operators(path, model, machine.device.noun)
    builder.expect_toolchain()
    samples = read_samples(inputs, model) if inputs else []
    runtime, skipped = _runtime_to_check_on(target, check=check)
    if inputs and not (runtime or checks_range):
        raise AutoschedError(f"--inputs is for the check, which cannot run: {skipped}")
    with ExitStack() as staging:
        staged = staging.enter_context(staged_file(output))
        module = to_relax(path, model)
        refuse_oversized(path, module, here=target.is_local, check=bool(runtime))
        if runtime and not db.exists():  # The guard stores its decisions.
            Connection(db, create=True).close()
        with (
            open_lookup(db, machine, predicted=predicted) as lookup,
            beside_any_tune(lookup, check=bool(runtime)),
        ):
            compiler = _Compiler(path, module, lookup, builder, quantized=is_quantized(model))
            advice = tuning_advice(cover(compiler.chosen), machine, tune_command)
            if strict and advice:
                raise NotTunedError(f"--strict: {advice}", cover(compiler.chosen))
            if runtime:
                guard = compiler.guard(model, runtime.reference_threads, samples)
                executable, result = compiler.checked(guard, runtime)
            else:
                if checks_range and compiler.half == FLOAT16:
                    skipped += refuse_overflow(path, model, samples)
                executable, result = compiler.unchecked(skipped)
        record = describe_model(
            module["main"],
            executable,
            builder,
            inputs=[entry.name for entry in model.graph.input],
            outputs=[entry.name for entry in model.graph.output],
            precisions={result.precision, *(kernel.precision for kernel in result.kernels)},
        )
        record = link(executable, staged, linker, builder, record)
        if bundle:
            staging.enter_context(staged_bundle(bundle, staged, output, record))
    if has_quantized_weights(model) and not compiler.quantized:
        _log.warning(
            "only the weights of %s are quantized, so they are widened and no product runs in "
            "INT8; for that, run `autosched quantize` on the float model",
            path,
        )
    for warning in compile_warnings(result, compiler.chosen, builder, tune_command):
        _log.warning("%s", warning)
    written = Bundle(str(bundle), build_command()) if bundle else None
    return replace(
        result,
        library=str(output),
        signature=record.signature,
        bundle=written,
        is_graphed=builder.has_graphs and is_graphed(executable),
    )


def _runtime_to_check_on(target: Target, *, check: bool) -> tuple[ModelRuntime | None, str]:
    """Returns the opened device, or else why the check is skipped."""
    if not target.is_local:
        return None, "the library is for another machine"
    if not check:
        return None, "--no-check was passed"
    try:
        return backend_of(target.machine).model_runtime(target), ""
    except AutoschedError as error:
        _log.warning("the model is not checked: %s", error)
        return None, str(error)


class _Compiler:
    def __init__(
        self, path: Path, module: Any, lookup: Lookup, builder: ModelBuilder, *, quantized: bool
    ) -> None:
        self._path = path
        self._lookup = lookup
        self._machine = lookup.machine
        self._builder = builder
        self._rewriter = Rewriter(module, lookup)
        self.chosen = self._rewriter.rewrite(lookup.choose)
        # A model whose inputs are bytes can multiply them without ever rounding to more.
        products = (workload for workload in self.chosen.counts if not workload.memory_bound)
        self.quantized = quantized or any(isinstance(w, Quantized) for w in products)
        self.half = next((w.dtype for w in self.chosen.counts if w.dtype in HALF_STEPS), None)

    def guard(self, model: onnx.ModelProto, threads: int, samples: Sequence[Sample]) -> Guard:
        if not (self.quantized or self.half):
            return Guard(model, threads, samples)
        return AccuracyGuard(
            self._path, model, threads, samples, quantized=self.quantized, half=self.half
        )

    def unchecked(self, reason: str) -> tuple[Any, Compilation]:
        keep_default = recall_decision(self._lookup.store, self._machine, self._key)
        kept = self._rewriter.rewrite(self._default) if keep_default else self.chosen
        result = replace(self._result(kept), check=Check(not_checked=[reason]))
        return build_model(kept.module, self._builder), result

    def checked(self, guard: Guard, runtime: ModelRuntime) -> tuple[Any, Compilation]:
        device = runtime.device
        versions = self._versions(runtime)
        modules = {name: version.module for name, version in versions.items()}
        builds = build_models(modules, self._builder)
        stopwatch = runtime.stopwatch()
        timers: dict[str, Timer] = {}
        checks, errors, profilers = {}, {}, {}
        for name, version in versions.items():
            running = Running(builds[name].to_run, guard.timed_inputs, device)
            checks[name], errors[name] = guard.check(self._candidate(version, running, device))
            profilers[name] = running.profiler([*version.owners, *version.generic], stopwatch)
            timers[name] = timer_of(running.run)
            timers[f"{name} kernels"] = profilers[name].time
        rival = find_rival(self._path, guard, runtime)
        timers["library"] = timer_of(rival.run)
        rounds = interleave(timers, _TIMING_S, _LEAST_ROUNDS)
        times = steady_times(rounds)
        kept = self._faster(rounds)

        measured = ModelTimes(
            compiled_ms=times[kept],
            tuned_ms=times["tuned"],
            default_ms=times.get("default", times["tuned"]),
            kernels_ms=times[f"{kept} kernels"],
            library=rival.name,
            library_ms=times["library"],
            relative_error=errors[kept],
            library_relative_error=rival.error,
        )
        result = replace(
            self._result(versions[kept]),
            kernels=cover(versions[kept], profilers[kept].function_ms(measured.kernels_ms)),
            times=measured,
            check=replace(checks[kept], reference=runtime.reference_name),
            uncompared=rival.gap,
            busy=rounds.busy,
        )
        return builds[kept].to_save, result

    def _versions(self, runtime: ModelRuntime) -> dict[str, Rewritten]:
        """Returns the model with the chosen schedules, and with the default ones if they differ."""
        dropped = self._rewriter.dropped_fusions()
        decisions.settle_fusions(self._rewriter.counts, self._lookup, runtime)
        if self._rewriter.dropped_fusions() != dropped:
            self.chosen = self._rewriter.rewrite(self._lookup.choose)
        versions = {"tuned": self.chosen}
        if any(c.schedule != self._default(w).schedule for w, c in self.chosen.choices.items()):
            versions["default"] = self._rewriter.rewrite(self._default)
        return versions

    def _candidate(self, version: Rewritten, running: Running, device: Any) -> Candidate:
        choose = self._lookup.choose if version is self.chosen else self._default

        def rebuild(part: onnx.ModelProto, inputs: Arrays) -> list[np.ndarray]:
            module = Rewriter(to_relax(self._path, part), self._lookup).rewrite(choose).module
            executable = build_model(module, self._builder)
            return as_arrays(Running(executable, inputs, device).run())

        used = Precision.needed_by(choice.space.algorithm for choice in version.choices.values())
        return Candidate(
            running,
            tolerance=used.model_tolerance,
            rebuild=rebuild,
            advice=_FAST_ALGORITHMS if used.winograd else "",
        )

    def _faster(self, rounds: Rounds[str]) -> str:
        """Returns the version to keep. Only a timing on an idle machine settles that for good."""
        store, machine = self._lookup.store, self._machine
        assert store
        if "default" not in rounds:
            return "tuned"
        if not rounds.busy and recall_decision(store, machine, self._key) is None:
            samples = {name: rounds[name].sum(axis=1).tolist() for name in ("tuned", "default")}
            slower = decisions.clearly_slower(samples["tuned"], samples["default"])
            record_decision(store, machine, self._key, slower, samples)
        return "default" if recall_decision(store, machine, self._key) else "tuned"

    def _default(self, workload: Workload) -> Choice:
        return default_choice(workload, self._machine)

    @property
    def _key(self) -> str:
        choices, counts = self.chosen.choices, self.chosen.counts
        kernels = [(w.line, counts[w], choice.schedule.as_dict()) for w, choice in choices.items()]
        return decision_key("keep default", kernels)

    def _result(self, kept: Rewritten) -> Compilation:
        asked = str(self._machine.precision.products)
        obstacle = graph_obstacle(kept.module) if self._builder.has_graphs else None
        return Compilation(
            kernels=cover(kept),
            device=self._machine.device.name,
            threads=self._machine.threads,
            kept="tuned" if kept is self.chosen else "default",
            dropped_fusions=[workload.line for workload in self._rewriter.dropped_fusions()],
            environment=self._builder.environment,
            how_to_run=self._builder.how_to_run,
            precision=PRECISIONS[INT8] if self.quantized else asked,
            graph_obstacle=obstacle,
        )

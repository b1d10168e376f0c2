"""`autosched compile`: an ONNX file to a shared library that plain TVM loads."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import tvm

from autosched.compilation import Compilation, ModelTimes
from autosched.compile import guard
from autosched.compile.coverage import NotTunedError, cover, shortfall
from autosched.compile.cuda_runtime import UNSUPPORTED_CARD, cuda_device
from autosched.compile.library import build_model, build_models, find_linker, link
from autosched.compile.rewrite import Rewriter, Rewritten
from autosched.compile.running_tune import beside_any_tune
from autosched.db.connection import Connection
from autosched.db.decisions import decision_key, recall_decision, record_decision
from autosched.db.lookup import Choice, Lookup, default_choice, open_lookup
from autosched.devices.host import usable_cores
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError, InputError
from autosched.graph.onnx_file import Shapes, load_model
from autosched.graph.onnx_import import to_relax
from autosched.measure.cuda.extras import needs_cuda_12
from autosched.measure.cuda.nvrtc import expect_buildable
from autosched.measure.library import library_name
from autosched.measure.threads import use_threads
from autosched.measure.timing import Timer, interleave, steady_times, timer_of
from autosched.output import staged_file
from autosched.spaces.program import TOLERANCE
from autosched.workloads.base import Workload

_TIMING_S = 3.0
_LEAST_ROUNDS = 7
_TF32_TOLERANCE = 1e-2  # For a whole model, whose layers add up their errors.

_log = logging.getLogger(__name__)


def compile_model(
    path: Path,
    output: Path,
    machine: Machine,
    db: Path,
    shapes: Shapes,
    *,
    strict: bool,
    check: bool,
    tune_command: str,
    gpu: int = 0,
    predicted: bool = False,
) -> Compilation:
    """`check` needs `machine` to be this one. `tune_command` is named where tuning would help."""
    model, linker = load_model(path, shapes), find_linker(machine.device)
    if output.suffix != ".so":
        raise InputError(f"the output {output} must be a file whose name ends in .so")
    if machine.on_gpu:
        expect_buildable(machine.device.arch)
    with staged_file(output) as staged:
        module = to_relax(path, model)
        device = _device_to_check_on(machine, gpu) if check else None
        check = device is not None
        if check:
            use_threads(machine.threads or 1)
            if not db.exists():  # The guard stores its decisions.
                with closing(Connection(db, create=True)):
                    pass
        with (
            open_lookup(db, machine, predicted=predicted) as lookup,
            beside_any_tune(lookup, check),
        ):
            compiler = _Compiler(module, lookup)
            if problem := shortfall(cover(compiler.chosen)):
                advice = f"{problem} To tune them for {machine}, run: {tune_command}"
                if strict:
                    raise NotTunedError(f"--strict: {advice}", cover(compiler.chosen))
                _log.warning("%s", advice)
            executable, result = compiler.checked(model, device) if check else compiler.unchecked()
        if result.kept == "default":
            _log.warning("the default schedules measured faster on this model, and were kept")
        link(executable, staged, linker, machine.device)
    if machine.on_gpu and needs_cuda_12(machine.device.capability):
        _log.warning(
            "%s, so this library may not load. `export --format cuda` needs no TVM to run",
            UNSUPPORTED_CARD,
        )
    return result


def _device_to_check_on(machine: Machine, gpu: int) -> Any | None:
    try:
        return cuda_device(gpu) if machine.on_gpu else tvm.cpu()
    except AutoschedError as error:
        _log.warning("the model is not checked: %s", error)
        return None


def _check(reference: guard.Reference, running: guard.Running, version: Rewritten) -> float:
    used = {choice.space.algorithm for choice in version.choices.values()}
    try:
        return reference.check(running.run(), _TF32_TOLERANCE if "tf32" in used else TOLERANCE)
    except AutoschedError as error:
        if "winograd" in used:
            raise AutoschedError(
                f"{error}. Winograd kernels round more: try --no-winograd"
            ) from None
        raise


class _Compiler:
    def __init__(self, module: Any, lookup: Lookup) -> None:
        self._lookup, self._machine = lookup, lookup.machine
        self._rewriter = Rewriter(module, lookup)
        self.chosen = self._rewriter.rewrite(lookup.choose)

    def unchecked(self) -> tuple[Any, Compilation]:
        keep_default = recall_decision(self._lookup.store, self._machine, self._key)
        kept = self._rewriter.rewrite(self._default) if keep_default else self.chosen
        return build_model(kept.module, self._machine.device), self._result(kept)

    def checked(self, model: onnx.ModelProto, device: Any) -> tuple[Any, Compilation]:
        store, machine = self._lookup.store, self._machine
        assert store
        dropped = self._rewriter.dropped_fusions()
        if not machine.on_gpu:  # There, a fusion always saves a launch.
            guard.settle_fusions(self._rewriter.counts, self._lookup)
        if self._rewriter.dropped_fusions() != dropped:
            self.chosen = self._rewriter.rewrite(self._lookup.choose)
        versions = {"tuned": self.chosen}
        if any(c.schedule != self._default(w).schedule for w, c in self.chosen.choices.items()):
            versions["default"] = self._rewriter.rewrite(self._default)
        built = build_models({name: v.module for name, v in versions.items()}, machine.device)

        reference = guard.Reference(model, machine.threads or usable_cores())
        timers: dict[str, Timer] = {"library": timer_of(reference.run)}
        errors, profilers = {}, {}
        for name, version in versions.items():
            running = guard.Running(built[name], reference.inputs, device)
            errors[name] = _check(reference, running, version)
            profilers[name] = running.profiler([*version.owners, *version.generic])
            timers |= {name: timer_of(running.run), f"{name} kernels": profilers[name].time}
        rounds = interleave(timers, _TIMING_S, _LEAST_ROUNDS)
        times = steady_times(rounds)

        if "default" in versions and recall_decision(store, machine, self._key) is None:
            samples = {name: rounds[name].sum(axis=1).tolist() for name in versions}
            slower = guard.clearly_slower(samples["tuned"], samples["default"])
            record_decision(store, machine, self._key, slower, samples)
        kept = "default" if recall_decision(store, machine, self._key) else "tuned"
        measured = ModelTimes(
            compiled_ms=times[kept],
            tuned_ms=times["tuned"],
            default_ms=times.get("default", times["tuned"]),
            kernels_ms=times[f"{kept} kernels"],
            library=library_name() + " on the CPU" * machine.on_gpu,
            library_ms=times["library"],
            relative_error=errors[kept],
        )
        kernels = cover(versions[kept], profilers[kept].function_ms(measured.kernels_ms))
        return built[kept], replace(self._result(versions[kept]), kernels=kernels, times=measured)

    def _default(self, workload: Workload) -> Choice:
        return default_choice(workload, self._machine)

    @property
    def _key(self) -> str:
        choices, counts = self.chosen.choices, self.chosen.counts
        kernels = [(w.line, counts[w], choice.schedule.as_dict()) for w, choice in choices.items()]
        return decision_key("keep default", kernels)

    def _result(self, kept: Rewritten) -> Compilation:
        return Compilation(
            kernels=cover(kept),
            device=self._machine.device.name,
            threads=self._machine.threads,
            kept="tuned" if kept is self.chosen else "default",
            dropped_fusions=[workload.line for workload in self._rewriter.dropped_fusions()],
        )

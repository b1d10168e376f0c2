"""`autosched compile`: an ONNX file to a shared library that plain TVM loads."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from autosched.compile import guard
from autosched.compile.coverage import NotTunedError, cover, shortfall
from autosched.compile.library import build_model, build_models, find_linker, link, staged_output
from autosched.compile.rewrite import Rewriter, Rewritten
from autosched.db.connection import Connection
from autosched.db.decisions import decision_key, recall_decision, record_decision
from autosched.db.lookup import Choice, Lookup, default_choice, open_lookup
from autosched.devices.cpu import Machine
from autosched.graph.onnx_file import Shapes, load_model
from autosched.graph.onnx_import import to_relax
from autosched.measure.library import library_name
from autosched.measure.threads import use_threads
from autosched.measure.timing import Timer, interleave, steady_times, timer_of
from autosched.results import Compilation, ModelTimes
from autosched.workloads.base import Workload

_TIMING_S = 3.0
_LEAST_ROUNDS = 7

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
) -> Compilation:
    """`check` needs `machine` to be this one. `tune_command` is named where tuning would help."""
    model, linker = load_model(path, shapes), find_linker(machine.device)
    with staged_output(output) as staged:
        module = to_relax(path, model)
        if check:
            use_threads(machine.threads)
            if not db.exists():  # The guard stores its decisions.
                with closing(Connection(db, create=True)):
                    pass
        with open_lookup(db, machine) as lookup:
            compiler = _Compiler(module, lookup)
            if problem := shortfall(cover(compiler.chosen)):
                advice = f"{problem} To tune them for {machine}, run: {tune_command}"
                if strict:
                    raise NotTunedError(f"--strict: {advice}", cover(compiler.chosen))
                _log.warning("%s", advice)
            executable, result = compiler.checked(model) if check else compiler.unchecked()
        if result.kept == "default":
            _log.warning("the default schedules measured faster on this model, and were kept")
        link(executable, staged, linker)
    return result


class _Compiler:
    def __init__(self, module: Any, lookup: Lookup) -> None:
        self._lookup, self._machine = lookup, lookup.machine
        self._rewriter = Rewriter(module, lookup)
        self.chosen = self._rewriter.rewrite(lookup.choose)

    def unchecked(self) -> tuple[Any, Compilation]:
        keep_default = recall_decision(self._lookup.store, self._machine, self._key)
        kept = self._rewriter.rewrite(self._default) if keep_default else self.chosen
        return build_model(kept.module, self._machine.device), self._result(kept)

    def checked(self, model: onnx.ModelProto) -> tuple[Any, Compilation]:
        store, machine = self._lookup.store, self._machine
        assert store
        dropped = self._rewriter.dropped_fusions()
        guard.settle_fusions(self._rewriter.counts, self._lookup)
        if self._rewriter.dropped_fusions() != dropped:
            self.chosen = self._rewriter.rewrite(self._lookup.choose)
        versions = {"tuned": self.chosen}
        if any(c.schedule != self._default(w).schedule for w, c in self.chosen.choices.items()):
            versions["default"] = self._rewriter.rewrite(self._default)
        built = build_models({name: v.module for name, v in versions.items()}, machine.device)

        reference = guard.Reference(model, machine.threads)
        timers: dict[str, Timer] = {"library": timer_of(reference.run)}
        errors, profilers = {}, {}
        for name, version in versions.items():
            running = guard.Running(built[name], reference.inputs)
            errors[name] = reference.check(running.run())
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
            library=library_name(),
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

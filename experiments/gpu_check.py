"""Checks the whole CUDA path on this machine's GPU in under eight minutes, and reports every fault.

It runs each CUDA template and each form of the vendor libraries. It then tunes ResNet-50's
kernels briefly beside cuDNN, in FP16, in float32 and with TF32, and a large product beside cuBLAS.
It writes results.json and kernels.db. It runs from a checkout that is not installed, and needs
neither TVM nor MLflow. Where TVM is there, it also compiles and profiles a model.
"""

import argparse
import json
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.driver import Driver
from autosched.backends.cuda.local_gpus import gpus_to_measure_on
from autosched.backends.registry import CUDA, parse_target, spaces_for
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.db.summary import summarize
from autosched.devices.precision import LOOSEST, Precision, Products
from autosched.errors import AutoschedError
from autosched.measure.local import LocalRunner
from autosched.measure.measurer import describe
from autosched.measure.pool import LoneDevice
from autosched.measure.records import Outcome, StopReason
from autosched.report.totals import totals
from autosched.search.settings import Settings
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.concat import Concat
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.half_precision import Bfloat16, Float16, in_precision
from autosched.workloads.kernel_list import read_kernel_list
from autosched.workloads.lines import parse_line
from autosched.workloads.low_precision import Operation
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU, activation_of
from autosched.workloads.quantized import Quantized
from autosched.workloads.reduction import Reduction

if TYPE_CHECKING:
    from autosched.search.run import TuningRun

ROOT = Path(__file__).resolve().parents[1]

_FUSED = Epilogue.of(bias=True, residual=True, activation=RELU)
_CLIPPED = Epilogue.of(bias=True, activation=activation_of("clip", 0, 6))
# Their sizes are awkward, so that tiles have tails. The vendor libraries have these.
PRODUCTS: list[Workload] = [
    Conv2d(2, 24, (13, 11), 40, (3, 3), padding=(1, 1, 1, 1), epilogue=_FUSED),
    Conv2d(
        1, 12, (17, 17), 18, (5, 2), stride=(2, 2), dilation=(1, 2), padding=(0, 1, 2, 1), groups=3
    ),
    Conv2d(1, 30, (15, 15), 30, (3, 3), stride=(2, 2), groups=30, epilogue=_CLIPPED),
    Dense(1, 5, 301, 70, Epilogue.of(bias=True, activation=RELU)),
    BatchMatmul(3, 33, 20, 47),
]
# The first two are read where they lie, and the first has a long sum, for a split reduction.
_PIPELINED: list[Operation] = [
    Conv2d(2, 96, (7, 5), 72, (3, 3), padding=(1, 1, 1, 1), epilogue=_FUSED),
    BatchMatmul(3, 33, 40, 56),
    Conv2d(1, 3, (19, 19), 20, (7, 7), stride=(2, 2), padding=(3, 3, 3, 3)),
    Dense(1, 70, 301, 50, Epilogue.of(bias=True, activation=RELU)),
    Conv2d(1, 24, (9, 9), 24, (3, 3), groups=24, epilogue=_CLIPPED),
]
HALF_PRODUCTS: list[Workload] = [
    kind.between_layers(operation) for kind in (Float16, Bfloat16) for operation in _PIPELINED
]
NARROW_OTHERS: list[Workload] = [
    *(
        Quantized(operation=Float16.between_layers(operation).operation, asymmetric=number == 0)
        for number, operation in enumerate(_PIPELINED)
        if not isinstance(operation, BatchMatmul)
    ),
    parse_line("pool_float16|i+1_6_9_9|w+3_3|o+1_6_5_5|ws+2_2|wd+1_1|p+1_1|f+max|l+nhwc_nhwc"),
    parse_line("elementwise_float|o+31_50|x0+1550_0_1_31|t+bfloat16_float16"),
]
OTHERS: list[Workload] = [
    parse_line("pool_float|i+1_6_9_9|w+3_3|o+1_6_5_5|ws+2_2|wd+1_1|p+1_1|f+max"),
    parse_line("elementwise_float|o+31_50|x0+1550_0_50_1|x1+50_0_0_1|f+add_0_1_tanh_2"),
    Concat(7, (3, 64, 1)),
    Reduction("mean", 3, 49, 10),
]

_LIBRARY_FINALS_S = 0.2
_MOST_ERROR_CHARACTERS = 600
# A search ends this far into its step, which leaves time for any finals that are still due.
_SEARCH_SHARE = 0.75


class OutOfTime(BaseException):
    """Ends a step. It passes through the handlers that keep a step going."""


class Report(logging.Handler):
    """Gathers results, failures and the tuner's warnings, and keeps results.json current."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.WARNING)
        self.results: dict[str, Any] = {"failures": [], "warnings": [], "seconds": {}}
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        self.results["warnings"].append(record.getMessage())
        print(f"warning: {record.getMessage()}", flush=True)

    def fail(self, what: str, cause: str) -> None:
        self.results["failures"].append(f"{what}: {cause}")
        print(f"FAILED {what}: {cause}", flush=True)

    def add(self, section: str, row: dict[str, Any]) -> None:
        self.results.setdefault(section, []).append(row)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(what, describe(error))
            self.add("tracebacks", {"what": what, "text": traceback.format_exc()})

    def step(self, name: str, work: Callable[[float], None], deadline: float) -> None:
        """Runs `work`, and ends it at the monotonic `deadline` whatever it is waiting for."""

        def interrupt(*_: object) -> None:
            raise OutOfTime

        started = time.monotonic()
        print(f"Checking {name}", flush=True)
        signal.signal(signal.SIGALRM, interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, max(0.01, deadline - started))
            with self.attempt(name):
                work(deadline)
        except OutOfTime:
            self.fail(name, "it ran out of time")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            self.results["seconds"][name] = time.monotonic() - started
            self.save()

    def save(self) -> None:
        self._path.write_text(json.dumps(self.results, indent=1))


class GpuCheck:
    def __init__(self, options: argparse.Namespace, report: Report) -> None:
        self._options = options
        self._report = report
        backend, ordinal = parse_target(options.target)
        if backend is not CUDA:
            raise AutoschedError("--target must be cuda, or a GPU's number as in cuda:1")
        found = CUDA.local_target(ordinal)
        ordinal = gpus_to_measure_on(found)[0]
        self._target = replace(found, ordinal=ordinal)
        self.gpu = found.machine.device
        self.has_tensor_cores = "mma" in self.gpu.features
        self._products = PRODUCTS + HALF_PRODUCTS * self.has_tensor_cores
        report.results["machine"] = {
            "device": self.gpu.description,
            "driver": Driver(ordinal).cuda_release,
            "toolchain": nvrtc.toolchain(),
            "python": sys.version,
        }

    def templates(self, deadline: float) -> None:
        """Runs every default first, and then rounds of random schedules while time remains."""
        machine = self._target.machine.allowing(LOOSEST)
        rng = np.random.default_rng(0)
        workloads = self._products + OTHERS + NARROW_OTHERS * self.has_tensor_cores
        spaces = [space for workload in workloads for space in spaces_for(workload, machine)]
        wanted = {template.template for template in CUDA.templates}
        wanted -= {"cuda.sketch", "cuda.rule"}  # These need TVM, and `pytest -m gpu` runs them.
        if self.has_tensor_cores:
            for template in sorted(wanted - {space.template for space in spaces}):
                self._report.fail(template, "no workload here reaches it")
        with CUDA.open_runner(self._target) as runner:
            round_s = 0.0
            for number in range(1 + self._options.samples):
                started = time.monotonic()
                if started + 2 * round_s > deadline:
                    break
                picks = [
                    (s.workload, s.schedule(s.sample(rng, 1)[0]) if number else s.default)
                    for s in spaces
                ]
                self._run_schedules(runner, picks)
                round_s = time.monotonic() - started

    def _run_schedules(self, runner: LocalRunner, picks: list[tuple[Workload, Schedule]]) -> None:
        for workload, schedule in picks:  # They are built side by side.
            with self._report.attempt(f"preparing {workload.name}"):
                runner.prepare(workload, [schedule])
        for workload, schedule in picks:
            what = f"{schedule.template} on {workload.name}"
            with self._report.attempt(what):
                trial = runner.measure(workload, schedule, None)
                self._report.add("templates", {"workload": workload.line, **trial.as_dict()})
                if trial.outcome is not Outcome.OK:
                    self._report.fail(what, f"{trial.outcome}: {trial.detail}")

    def libraries(self, deadline: float) -> None:
        with CUDA.open_runner(self._target) as runner:
            for workload in self._products:
                what = f"the library on {workload.name}"
                with self._report.attempt(what):
                    default = spaces_for(workload, runner.machine)[0].default
                    verdict = runner.finals(workload, [default], _LIBRARY_FINALS_S)
                    self._report.add("libraries", {"workload": workload.line, **verdict.as_dict()})
                    for gap in verdict.gaps:
                        self._report.fail(what, gap)

    def listed(self, products: Products) -> dict[Workload, int]:
        kernels = read_kernel_list(self._options.list)
        return {in_precision(k.workload, products, keeps_tensors=False): k.count for k in kernels}

    def tuning(self, name: str, counts: dict[Workload, int], trials: int, deadline: float) -> None:
        # Imported here, so that the other steps run where LightGBM or Optuna is missing.
        from autosched.search.loop import tune_on
        from autosched.search.run import TuningRun
        from autosched.search.transfer import choose_sources

        machine = self._target.machine.allowing(Precision(tf32=name == "tf32"))
        started = time.monotonic()
        budget_s = _SEARCH_SHARE * (deadline - started)
        with (
            closing(Connection(self._options.out / "kernels.db", create=True)) as connection,
            CUDA.open_runner(self._target) as runner,
        ):
            store = Store(connection)
            sources = choose_sources(store, machine, list(counts))
            run = TuningRun(counts, machine, store, Settings(trials, budget_s), sources=sources)
            try:
                tune_on(LoneDevice(runner), run, started + budget_s)
                for search in run.open:  # Only their finals are left, however long those take.
                    search.stop(StopReason.TIME)
                if run.open:
                    tune_on(LoneDevice(runner), run)
            finally:
                run.end()
                self._report_tuning(name, run)

    def whole_model(self, deadline: float) -> None:
        """Compiles and profiles a small model in FP16, as a user would."""
        from experiments.small_model import save_small_model

        folder = self._options.out
        flags = [*self._target.flags, "--precision", "fp16", "--json"]
        model = save_small_model(folder / "model.onnx").name
        path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT)])
        for command in ("compile", "profile"):
            done = subprocess.run(
                [sys.executable, "-m", "autosched", command, model, *flags],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": path},
                capture_output=True,
                text=True,
            )
            if done.returncode:
                self._report.fail(command, done.stderr.strip()[-_MOST_ERROR_CHARACTERS:])
                continue
            result = self._report.results[command] = json.loads(done.stdout)
            if command == "compile" and (result["uncompared"] or not result["checked"]):
                self._report.fail(command, result["uncompared"] or str(result["check"]))

    def _report_tuning(self, name: str, run: "TuningRun") -> None:
        kernels = summarize(run.store, list(run.kernel_ids.values()))
        sums = totals(kernels)
        self._report.results[name] = {"totals": sums, "kernels": list(map(asdict, kernels))}
        for trial in run.new_trials:
            if trial.ratio is None:
                what = f"{trial.schedule.template} in the {name} search"
                self._report.fail(what, f"{trial.outcome}: {trial.detail}")
        if uncompared := [kernel.name for kernel in kernels if not kernel.library_ms]:
            self._report.fail(f"the {name} search", f"no library time for {'; '.join(uncompared)}")
        for kernel in kernels:
            if kernel.best_ms and kernel.library_ms:
                theirs = f"{kernel.library_ms:.4f} ms in {kernel.library}"
                print(f"  {kernel.name}: {kernel.best_ms:.4f} ms beside {theirs}")
        print(f"  {', '.join(f'{key} {value:.4g}' for key, value in sums.items())}", flush=True)


def run_steps(options: argparse.Namespace, report: Report, started: float) -> None:
    check = GpuCheck(options, report)
    print(f"On {check.gpu.name}, with {nvrtc.toolchain()}")
    trials, side = options.trials, options.side
    in_float32 = check.listed(Products.FLOAT32)
    # Each step has its share of the time. What a step leaves over goes to the later ones.
    steps: list[tuple[str, Callable[[float], None], int]] = [
        ("the templates", check.templates, 4),
        ("the libraries", check.libraries, 3),
        ("a float32 search", partial(check.tuning, "float32", in_float32, trials), 4),
    ]
    if check.has_tensor_cores:
        in_fp16 = check.listed(Products.FP16)
        cubed: dict[Workload, int] = {Float16.between_layers(Dense(1, side, side, side)): 1}
        more_trials = trials + max(1, trials // 2)
        steps += [
            ("a search in FP16", partial(check.tuning, "fp16", in_fp16, trials), 6),
            ("a large product in FP16", partial(check.tuning, "fp16-cubed", cubed, trials), 3),
            ("a search with TF32", partial(check.tuning, "tf32", in_float32, more_trials), 4),
        ]
        if find_spec("tvm") and not options.no_model:
            steps.append(("a whole model", check.whole_model, 3))
    end = started + options.seconds
    for number, (name, work, share) in enumerate(steps):
        now = time.monotonic()
        shares_left = sum(later_share for _, _, later_share in steps[number:])
        report.step(name, work, now + (end - now) * share / shares_left)


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "experiments" / "work" / "gpu-check")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--list", type=Path, default=ROOT / "resnet50_const_conv_kernels.txt")
    parser.add_argument("--seconds", type=float, default=450, help="the limit on the whole run")
    parser.add_argument("--trials", type=int, default=48, help="the most for each listed kernel")
    parser.add_argument("--side", type=int, default=4096, help="the size of the large product")
    parser.add_argument("--no-model", action="store_true", help="skip the step that needs TVM")
    parser.add_argument("--samples", type=int, default=8, help="rounds of random schedules")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    # A search would resume from an earlier check's DB, and then run nothing.
    earlier = options.out / "kernels.db"
    if earlier.exists():
        earlier.replace(earlier.with_name(f"kernels-{earlier.stat().st_mtime_ns}.db"))
    report = Report(options.out / "results.json")
    logging.getLogger("autosched").addHandler(report)
    with report.attempt("opening the GPU"):
        run_steps(options, report, started)
    report.save()
    failures = report.results["failures"]
    print(f"Wrote {options.out} in {time.monotonic() - started:.0f} s. {len(failures)} failures.")
    for failure in failures:
        print(f"  {failure}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

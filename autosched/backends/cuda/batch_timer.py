"""Times a batch folder on a GPU machine that has no TVM: `python FOLDER/timer.pyz`.

The folder holds batch.json, the cubins, and a copy of this package. Each result is appended to
results.jsonl as it comes, so a stopped run resumes.
"""

import argparse
import json
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from autosched.backends.cuda.contention import WORKER, warn_of_other_work
from autosched.backends.cuda.cubins import Cubins
from autosched.backends.cuda.driver import Driver
from autosched.backends.cuda.nnfusion import NNFUSION
from autosched.backends.cuda.runner import CudaRunner
from autosched.devices.gpu import Gpu
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.measure.records import BATCH_RESULT_FORMAT, Outcome, Trial, Verdict
from autosched.measure.runner import FinalsError
from autosched.spaces.schedule import Schedule
from autosched.workloads.lines import parse_line

MANIFEST = "batch.json"
RESULTS = "results.jsonl"
CUBINS = "cubins"
TIMER = "timer.pyz"

_INTERRUPTED_STATUS = 130
_FINALISTS = 5
_FINALS_S = 1.0
_FOR_AN_OLDER_DRIVER = (
    "write the batch with the `cuda` extra, and here run "
    "pip install 'cuda-bindings<13' 'torch<2.11'"
)

Record = Callable[[str, Trial | Verdict], None]


def time_batch(folder: Path, ordinal: int, worker: str = WORKER) -> bool:
    """Times a batch's kernels, and tells whether every one got through its finals."""
    manifest = json.loads((folder / MANIFEST).read_text())
    driver = Driver(ordinal)
    gpu = _matching(Gpu.from_description(manifest["device"]), driver.describe(), folder)
    driver.expect_to_run(manifest["nvrtc_major"], _FOR_AN_OLDER_DRIVER)
    warn_of_other_work(driver)
    earlier = _earlier_results(folder / RESULTS, gpu)
    kernels = manifest["kernels"]
    complete = True
    runner = CudaRunner(
        machine=Machine(gpu),
        ordinal=ordinal,
        cubins=Cubins(folder / CUBINS),
        toolchain=manifest["toolchain"],
        worker=worker,
    )
    with runner, (folder / RESULTS).open("a", buffering=1) as results:
        results.write("\n")  # Ends a line that a crash may have torn.
        for number, kernel in enumerate(kernels, start=1):
            head = {"autosched": BATCH_RESULT_FORMAT, "device": gpu.description}
            head |= {name: kernel[name] for name in ("workload", "count")}
            done = [row for row in earlier if row["workload"] == kernel["workload"]]
            try:
                verdicts = [Verdict.from_dict(row["verdict"]) for row in done if "verdict" in row]
                if all(verdict.busy for verdict in verdicts):
                    trials = [Trial.from_dict(row["trial"]) for row in done if "trial" in row]
                    _time_kernel(runner, kernel, trials, partial(_write_result, results, head))
                note = "done"
            except FinalsError as error:
                note = f"failed: {error}"
                complete = False
            print(f"[{number}/{len(kernels)}] {kernel['workload']}: {note}", file=sys.stderr)
    return complete


def _write_result(
    results: TextIO, head: dict[str, Any], kind: str, result: Trial | Verdict
) -> None:
    row = head | {"created": time.time(), kind: result.as_dict()}
    print(json.dumps(row), file=results)


def _time_kernel(
    runner: CudaRunner, kernel: dict[str, Any], trials: list[Trial], record: Record
) -> None:
    workload = parse_line(kernel["workload"])
    seen = {trial.schedule for trial in trials}
    schedules = [Schedule.of(**values) for values in kernel["schedules"]]
    incumbents = [Schedule.of(**values) for values in kernel["incumbents"]]
    runner.prepare(workload, [])
    for schedule in schedules:
        if schedule in seen:
            continue
        best = min((t.ratio for t in trials if t.ratio and t.outcome is Outcome.OK), default=None)
        trials.append(runner.measure(workload, schedule, best))
        record("trial", trials[-1])
    timed = [trial for trial in trials if trial.outcome is Outcome.OK]
    ranked = [trial.schedule for trial in sorted(timed, key=lambda trial: trial.ratio or 0)]
    portable = list(filter(NNFUSION.admits, ranked))
    finalists = list(dict.fromkeys([*incumbents, *ranked[:_FINALISTS], *portable[:1]]))
    verdict = runner.finals(workload, finalists, _FINALS_S)
    record("verdict", verdict)
    for gap in verdict.gaps:
        logging.warning("%s: %s", workload.name, gap)


def _matching(built_for: Gpu, found: Gpu, folder: Path) -> Gpu:
    """Returns the card that was found, or raises an error if the batch does not suit it.

    Cards that differ only in memory and clocks have the same schedules.
    """
    varying = {
        name: getattr(found, name) for name in ("name", "clock_mhz", "memory_gb_per_s", "l2_bytes")
    }
    if replace(built_for, **varying) != found:
        (folder / "device.json").write_text(json.dumps(found.description, indent=2))
        raise AutoschedError(
            f"this batch is for {built_for.name} ({built_for.arch}, {built_for.sms} SMs), "
            f"and this is {found.name} ({found.arch}, {found.sms} SMs); "
            f"write it again with --device {folder / 'device.json'}"
        )
    return found


def _earlier_results(path: Path, gpu: Gpu) -> list[dict[str, Any]]:
    rows = []
    lines = path.read_text().splitlines() if path.exists() else []
    for line in lines:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return [row for row in rows if row["device"]["name"] == gpu.name]


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the candidates in this file's folder.")
    parser.add_argument("--gpu", type=int, default=0, help="the GPU's number")
    ordinal = parser.parse_args().gpu
    folder = Path(sys.argv[0]).resolve().parent
    try:
        complete = time_batch(folder, ordinal)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)
    except (AutoschedError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Copy {folder / RESULTS} back, and run: autosched import {RESULTS}")
    sys.exit(0 if complete else 1)

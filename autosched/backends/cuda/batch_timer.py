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
from pathlib import Path
from typing import Any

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

MANIFEST, RESULTS, CUBINS, TIMER = "batch.json", "results.jsonl", "cubins", "timer.pyz"
_FINALISTS = 5
_FINALS_S = 1.0
_FOR_AN_OLDER_DRIVER = (
    "write the batch with the `cuda` extra, and here run "
    "pip install 'cuda-bindings<13' 'torch<2.11'"
)

Record = Callable[[str, Trial | Verdict], None]


def time_batch(folder: Path, ordinal: int, worker: str = WORKER) -> bool:
    """Whether every kernel got through its finals."""
    manifest = json.loads((folder / MANIFEST).read_text())
    driver = Driver(ordinal)
    gpu = _matching(Gpu.from_description(manifest["device"]), driver.describe(), folder)
    driver.expect_to_run(manifest["nvrtc_major"], _FOR_AN_OLDER_DRIVER)
    warn_of_other_work(driver)
    earlier, complete = _earlier_results(folder / RESULTS, gpu), True
    runner = CudaRunner(
        Machine(gpu), ordinal, Cubins(folder / CUBINS), manifest["toolchain"], worker
    )
    with runner, (folder / RESULTS).open("a", buffering=1) as results:
        results.write("\n")  # Ends a line that a crash may have torn.
        for number, kernel in enumerate(manifest["kernels"], start=1):
            head = {"autosched": BATCH_RESULT_FORMAT, "device": gpu.description}
            head |= {name: kernel[name] for name in ("workload", "count")}

            def record(kind: str, result: Trial | Verdict, head: dict[str, Any] = head) -> None:
                print(
                    json.dumps(head | {"created": time.time(), kind: result.as_dict()}),
                    file=results,
                )

            done = [row for row in earlier if row["workload"] == kernel["workload"]]
            try:
                verdicts = [Verdict.from_dict(row["verdict"]) for row in done if "verdict" in row]
                if all(verdict.busy for verdict in verdicts):
                    trials = [Trial.from_dict(row["trial"]) for row in done if "trial" in row]
                    _time_kernel(runner, kernel, trials, record)
                note = "done"
            except FinalsError as error:
                note, complete = f"failed: {error}", False
            print(
                f"[{number}/{len(manifest['kernels'])}] {kernel['workload']}: {note}",
                file=sys.stderr,
            )
    return complete


def _time_kernel(
    runner: CudaRunner, kernel: dict[str, Any], trials: list[Trial], record: Record
) -> None:
    workload, seen = parse_line(kernel["workload"]), {trial.schedule for trial in trials}
    schedules, incumbents = (
        [Schedule.of(**s) for s in kernel[key]] for key in ("schedules", "incumbents")
    )
    runner.prepare(workload, [])
    for schedule in (schedule for schedule in schedules if schedule not in seen):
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
    """Cards that differ only in memory and clocks have the same schedules."""
    varying = {
        name: getattr(found, name) for name in ("name", "clock_mhz", "memory_gb_per_s", "l2_bytes")
    }
    if replace(built_for, **varying) != found:
        (folder / "device.json").write_text(json.dumps(found.description, indent=2))
        raise AutoschedError(
            f"this batch is for {built_for.name} ({built_for.arch}, {built_for.sms} SMs), "
            "and this is "
            f"{found.name} ({found.arch}, {found.sms} SMs); "
            f"write it again with --device {folder / 'device.json'}"
        )
    return found


def _earlier_results(path: Path, gpu: Gpu) -> list[dict[str, Any]]:
    rows = []
    for line in path.read_text().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return [row for row in rows if row["device"]["name"] == gpu.name]


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the candidates in this file's folder.")
    parser.add_argument("--gpu", type=int, default=0, help="the GPU's number")
    ordinal, folder = parser.parse_args().gpu, Path(sys.argv[0]).resolve().parent
    try:
        complete = time_batch(folder, ordinal)
    except KeyboardInterrupt:
        sys.exit(130)
    except (AutoschedError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Copy {folder / RESULTS} back, and run: autosched import {RESULTS}")
    sys.exit(0 if complete else 1)

"""The process that runs candidates: a line of JSON in, a line of JSON out."""

import json
import os
import resource
import sys
from dataclasses import asdict
from typing import Any

from autosched.children import die_with_parent
from autosched.devices.cpu import Cpu, Machine
from autosched.errors import AutoschedError
from autosched.spaces.schedule import Schedule
from autosched.workloads.lines import parse_line


def main() -> None:
    die_with_parent()
    # A crashing candidate is routine, and must not leave a core file of gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Libraries print, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # TVM imports PyTorch wherever it is installed, which costs seconds at every start.
    sys.modules["torch"] = None  # type: ignore[assignment]

    from autosched.measure.bench import Bench, describe

    greeting = json.loads(sys.stdin.readline())
    bench = Bench(Machine(Cpu(**greeting["device"]), greeting["threads"]))
    print("{}", file=replies)
    for line in sys.stdin:
        try:
            reply = _serve(bench, json.loads(line))
        except AutoschedError as error:
            reply = {"error": str(error)}
        except Exception as error:
            reply = {"error": describe(error)}
        print(json.dumps(reply), file=replies)


def _serve(bench: Any, request: dict[str, Any]) -> dict[str, Any]:
    workload = parse_line(request["workload"])
    schedules = [Schedule.of(**schedule) for schedule in request["schedules"]]
    if request["do"] == "measure":
        return asdict(bench.measure(workload, schedules[0], request["best_ratio"]))
    if request["do"] == "finals":
        verdict = bench.finals(workload, schedules, request["seconds"])
        return asdict(verdict) | {"winner": verdict.winner.as_dict()}
    bench.prepare(workload, schedules)
    return {}


if __name__ == "__main__":
    main()

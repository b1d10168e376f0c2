"""The process that runs candidates: a line of JSON in, a line of JSON out."""

import json
import os
import resource
import sys
from typing import Any

from autosched.devices.machine import Machine, device_of
from autosched.devices.precision import LOOSEST
from autosched.errors import AutoschedError
from autosched.measure.measurer import Measurer, describe
from autosched.spaces.schedule import Schedule
from autosched.system.children import die_with_parent
from autosched.workloads.lines import parse_line


def main() -> None:
    die_with_parent()
    # A crashing candidate is routine, and must not leave a core file of gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Libraries print, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    try:
        measurer = _measurer(**json.loads(sys.stdin.readline()))
    except AutoschedError as error:
        sys.exit(str(error))
    print("{}", file=replies)
    for line in sys.stdin:
        try:
            reply = _serve(measurer, json.loads(line))
        except AutoschedError as error:
            reply = {"error": str(error)}
        except Exception as error:
            reply = {"error": describe(error)}
        print(json.dumps(reply), file=replies)


def _measurer(device: dict[str, Any], threads: int, **settings: Any) -> Measurer:
    machine = Machine(device_of(device), threads, LOOSEST)
    if machine.on_gpu:
        from autosched.backends.cuda.measurer import GpuMeasurer

        return GpuMeasurer(machine, **settings)
    # TVM imports PyTorch wherever it is installed, which costs seconds at every start.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from autosched.backends.cpu.measurer import CpuMeasurer

    return CpuMeasurer(machine, **settings)


def _serve(measurer: Measurer, request: dict[str, Any]) -> dict[str, Any]:
    if request["do"] == "limits":
        return vars(measurer.limits())
    workload = parse_line(request["workload"])
    schedules = [Schedule.of(**schedule) for schedule in request["schedules"]]
    if request["do"] == "measure":
        return measurer.measure(workload, schedules[0], request["best_ratio"]).as_dict()
    if request["do"] == "finals":
        return measurer.finals(workload, schedules, request["seconds"]).as_dict()
    measurer.prepare(workload, schedules)
    return {}


if __name__ == "__main__":
    main()

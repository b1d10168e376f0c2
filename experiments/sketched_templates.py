"""Tunes operators that have templates with those alone, in TVM's spaces alone, and as a user does.

For TVM's spaces, each operator is an expression that computes the same as its line.
"""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tvm import te, topi

from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.runner import CpuRunner
from autosched.backends.cpu.threads import use_threads
from autosched.backends.registry import SpacesFor, spaces_for
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine
from autosched.measure.pool import LoneDevice
from autosched.search.loop import tune_on
from autosched.search.run import TuningRun
from autosched.search.settings import Settings
from autosched.sketches.reader import read_function
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space, families
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import BatchMatmul, Dense
from experiments.common import arguments, fresh_folder, publish, quiet_times

_TIMING_S = 3
_POOL = {"kernel": (3, 3), "stride": (2, 2), "dilation": (1, 1), "padding": (1, 1, 1, 1)}
_MATMUL = partial(topi.nn.batch_matmul, transpose_b=False)
_DEPTHWISE = partial(topi.nn.depthwise_conv2d_nchw, stride=1, padding=1, dilation=1)


def _depthwise(channels: int, size: int) -> Conv2d:
    image = size, size
    return Conv2d(1, channels, image, channels, (3, 3), padding=(1, 1, 1, 1), groups=channels)


# Each workload has the same operator in TE.
_OPERATORS: dict[Workload, Callable[..., Any]] = {
    Conv2d(1, 256, (14, 14), 1024, (1, 1)): partial(
        topi.nn.conv2d_nchw, stride=1, padding=0, dilation=1
    ),
    _depthwise(96, 56): _DEPTHWISE,
    _depthwise(384, 14): _DEPTHWISE,
    Dense(1, 128, 384, 1536): topi.nn.matmul,
    BatchMatmul(32, 1, 64, 512): _MATMUL,
    BatchMatmul(12, 32, 64, 32): _MATMUL,
    BatchMatmul(12, 128, 32, 128): _MATMUL,
    BatchMatmul(12, 384, 64, 384): _MATMUL,
    parse_line("pool_float|i+1_64_112_112|w+3_3|o+1_64_56_56|ws+2_2|wd+1_1|p+1_1|f+max"): partial(
        topi.nn.pool2d, **_POOL, pool_type="max"
    ),
    parse_line("reduce_float|i+1024_384_1|f+sum"): partial(topi.sum, axis=1),
}


def _templates_alone(workload: Workload, machine: Machine) -> list[Space]:
    return families(spaces_for(workload, machine))[0]


def _winner(workload: Workload, spaces: SpacesFor, machine: Machine, folder: Path) -> Schedule:
    """Tunes from an empty DB, and with no prior, which may know the shape."""
    db = fresh_folder(folder) / "kernels.db"
    with closing(Connection(db, create=True)) as connection, CpuRunner(machine) as runner:
        store = Store(connection)
        run = TuningRun({workload: 1}, machine, store, Settings(), spaces=spaces)
        tune_on(LoneDevice(runner), run)
        (kernel,) = run.kernel_ids.values()
        winner = store.best_schedule(kernel)
    assert winner
    return winner


def compare(workload: Workload, machine: Machine, folder: Path) -> dict[str, Any]:
    operands = [te.placeholder(tensor.shape, name=n) for n, tensor in workload.operands.items()]
    function = te.create_prim_func([*operands, _OPERATORS[workload](*operands)])
    searches: dict[str, tuple[Workload, SpacesFor]] = {
        "templates": (workload, _templates_alone),
        "sketches": (read_function(function).expression, spaces_for),
    }
    if len(families(spaces_for(workload, machine))) > 1:
        searches["both"] = workload, spaces_for
    timers = {}
    for way, (tuned, spaces) in searches.items():
        winner = _winner(tuned, spaces, machine, folder / way)
        timers[way] = CpuHarness(tuned, machine).executable(winner).time_stages
    return {"kernel": workload.name, "ms": quiet_times(timers, _TIMING_S)}


def main() -> None:
    options = arguments(__doc__).parse_args()
    started = time.time()
    use_threads(options.threads)
    folder = options.work.resolve() / "sketched-templates"
    rows = []
    for workload in _OPERATORS:
        rows.append(compare(workload, local_machine(options.threads), folder))
        print(rows[-1], flush=True)
    publish("sketched-templates", started, {"threads": options.threads, "rows": rows}, {})


if __name__ == "__main__":
    main()

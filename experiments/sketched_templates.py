"""Tunes operators that have templates both with those and in TVM's spaces, and times the winners.

Each operator is listed twice, as its own line and as an expression that computes the same.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tvm import te, topi

from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.threads import use_threads
from autosched.devices.host import local_machine
from autosched.sketches.reader import read_function
from autosched.spaces.schedule import Schedule
from autosched.workloads.lines import parse_line
from experiments.common import arguments, publish, quiet_times, tune_alone

_TIMING_S = 3
_UNPADDED = {"stride": 1, "padding": 0, "dilation": 1}
_PADDED = _UNPADDED | {"padding": 1}
_POOL = {"kernel": (3, 3), "stride": (2, 2), "dilation": (1, 1), "padding": (1, 1, 1, 1)}

# Each line has the shapes of its operands, and the same operator in TE.
_OPERATORS: dict[str, tuple[list[tuple[int, ...]], Callable[..., Any]]] = {
    "cudnn_convolution_op_float|i+1_256_14_14|w+1024_256_1_1|o+1_1024_14_14|ws+1_1|wd+1_1|p+0_0": (
        [(1, 256, 14, 14), (1024, 256, 1, 1)],
        partial(topi.nn.conv2d_nchw, **_UNPADDED),
    ),
    "cudnn_convolution_op_float|i+1_96_56_56|w+96_1_3_3|o+1_96_56_56|ws+1_1|wd+1_1|p+1_1|g+96": (
        [(1, 96, 56, 56), (96, 1, 3, 3)],
        partial(topi.nn.depthwise_conv2d_nchw, **_PADDED),
    ),
    "dense_float|i+128_384|w+384_1536|o+128_1536": ([(128, 384), (384, 1536)], topi.nn.matmul),
    "batch_matmul_float|i+12_128_32|w+12_32_128|o+12_128_128": (
        [(12, 128, 32), (12, 32, 128)],
        partial(topi.nn.batch_matmul, transpose_b=False),
    ),
    "pool_float|i+1_64_112_112|w+3_3|o+1_64_56_56|ws+2_2|wd+1_1|p+1_1|f+max": (
        [(1, 64, 112, 112)],
        partial(topi.nn.pool2d, **_POOL, pool_type="max"),
    ),
    "reduce_float|i+1024_384_1|f+sum": ([(1024, 384)], partial(topi.sum, axis=1)),
}


def compare(line: str, threads: int, folder: Path) -> dict[str, Any]:
    shapes, compute = _OPERATORS[line]
    operands = [te.placeholder(shape, name=f"x{number}") for number, shape in enumerate(shapes)]
    function = te.create_prim_func([*operands, compute(*operands)])
    workloads = {"templates": parse_line(line), "sketches": read_function(function).expression}
    timers, tuning_s = {}, {}
    for way, workload in workloads.items():
        run = tune_alone(workload, folder / way, "--threads", threads)
        winner = Schedule.of(**run.result["kernels"][0]["schedule"])
        timers[way] = CpuHarness(workload, local_machine(threads)).executable(winner).time_stages
        tuning_s[way] = run.wall_s
    name = workloads["templates"].name
    return {"kernel": name, "tuning_s": tuning_s, "ms": quiet_times(timers, _TIMING_S)}


def main() -> None:
    options = arguments(__doc__).parse_args()
    started = time.time()
    use_threads(options.threads)
    rows = []
    for line in _OPERATORS:
        rows.append(compare(line, options.threads, options.work.resolve() / "sketched-templates"))
        print(rows[-1], flush=True)
    publish("sketched-templates", started, {"threads": options.threads, "rows": rows}, {})


if __name__ == "__main__":
    main()

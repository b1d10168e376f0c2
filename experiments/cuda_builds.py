"""Builds default and sampled schedules of each template for ResNet-50's kernels.

It builds for sm_70, sm_80 and sm_90, and needs no GPU.
"""

import argparse
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from statistics import median

import numpy as np

from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.cuda.nvrtc import compile_cubin
from autosched.backends.registry import spaces_for
from autosched.devices.catalogue import CATALOGUE
from autosched.devices.gpu import MOST_BLOCK_REGISTERS, MOST_THREADS, Gpu
from autosched.devices.host import usable_cores
from autosched.devices.machine import Machine
from autosched.devices.precision import LOOSEST
from autosched.spaces.program import Program
from autosched.workloads.kernel_list import read_kernel_list
from experiments import raw
from experiments.common import RESNET50, publish


def build(program: Program, gpu: Gpu) -> tuple[float, bool, bool]:
    """Builds a program. Returns the CPU seconds, and whether it is over a limit or spills."""
    start = time.thread_time()
    over = spills = False
    for kernel in kernels_of(program):
        cubin = compile_cubin(kernel.source(), gpu.arch)
        over |= kernel.threads > MOST_THREADS or cubin.shared_bytes > gpu.shared_bytes_per_block
        over |= cubin.registers * kernel.threads > MOST_BLOCK_REGISTERS
        spills |= cubin.spilled_bytes > 0
    return time.thread_time() - start, over, spills


def programs(samples: int) -> dict[tuple[str, str], list[tuple[Program, Gpu]]]:
    """Returns what to build, by template and by whether it is the default or sampled."""
    rng = np.random.default_rng(0)
    found = defaultdict(list)
    for alias, kernel in product(("v100", "a100", "h100"), read_kernel_list(RESNET50)):
        gpu = CATALOGUE[alias][0]
        for space in spaces_for(kernel.workload, Machine(gpu).allowing(LOOSEST)):
            found[space.template, "default"].append((space.program(space.default), gpu))
            for schedule in map(space.schedule, space.sample(rng, samples)):
                found[space.template, "sampled"].append((space.program(schedule), gpu))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20, help="for each kernel and template")
    options = parser.parse_args()
    started = time.time()
    rows: list[raw.Result] = []
    for (template, schedules), jobs in programs(options.samples).items():
        with ThreadPoolExecutor(usable_cores()) as builders:
            seconds, over, spills = zip(*builders.map(lambda job: build(*job), jobs), strict=True)
        rows.append(
            {
                "template": template,
                "schedules": schedules,
                "built": len(jobs),
                "over_a_limit": sum(over),
                "spill": sum(spills),
                "median_cpu_s": median(seconds),
            }
        )
    metrics = {f"{row['template']} {row['schedules']} spill": row["spill"] for row in rows}
    publish("cuda-builds", started, {"rows": rows}, metrics)


if __name__ == "__main__":
    main()

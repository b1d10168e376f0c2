"""Builds sampled and default schedules of ResNet-50's kernels for three GPUs. It needs none."""

import argparse
import math
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from autosched.devices.catalogue import CATALOGUE
from autosched.devices.gpu import MOST_BLOCK_REGISTERS, MOST_THREADS, Gpu
from autosched.devices.host import usable_cores
from autosched.devices.machine import Machine
from autosched.measure.cuda.cubins import kernels_of
from autosched.measure.cuda.nvrtc import compile_cubin
from autosched.spaces.program import Program
from autosched.spaces.registry import spaces_for
from autosched.workloads.kernel_list import read_kernel_list
from experiments.common import RESNET50


def build(program: Program, gpu: Gpu) -> tuple[float, bool, bool]:
    """Its seconds, whether it is over a limit, and whether it spills."""
    start, over, spills = time.perf_counter(), False, False
    for kernel in kernels_of(program):
        cubin = compile_cubin(kernel.source(), gpu.arch)
        over |= kernel.threads > MOST_THREADS or cubin.shared_bytes > gpu.shared_bytes_per_block
        over |= cubin.registers * kernel.threads > MOST_BLOCK_REGISTERS
        spills |= cubin.spilled_bytes > 0
    return time.perf_counter() - start, over, spills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20)
    samples, rng = parser.parse_args().samples, np.random.default_rng(0)
    for alias in ("v100", "a100", "h100"):
        gpu = CATALOGUE[alias][0]
        spaces = [spaces_for(k.workload, Machine(gpu))[0] for k in read_kernel_list(RESNET50)]
        defaults = [space.program(space.default) for space in spaces]
        sampled = [s.program(s.schedule(point)) for s in spaces for point in s.sample(rng, samples)]
        for name, programs in (("defaults", defaults), ("sampled", sampled)):
            with ThreadPoolExecutor(usable_cores()) as builders:
                seconds, over, spills = zip(
                    *builders.map(build, programs, [gpu] * len(programs)), strict=True
                )
            filling = sum(math.prod(kernels_of(p)[0].grid) >= gpu.sms for p in programs)
            print(
                f"{gpu.arch}, {len(programs)} {name}: median {median(seconds):.2f} s, "
                f"at most {max(seconds):.1f} s; "
                f"{sum(over)} over a limit, {sum(spills)} spill, "
                f"{filling} have a block for every SM",
                flush=True,
            )


if __name__ == "__main__":
    main()

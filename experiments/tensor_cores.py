"""Builds the default tensor-core kernels for sm_80, sm_86 and sm_90, and inspects them.

It counts spills with NVRTC, bank conflicts in the emulator, and the instructions in the main loop
of a 4096-cubed product with nvdisasm. It needs the `dev` extra, and no GPU.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product

from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.cuda.source import CudaKernel
from autosched.backends.cuda.templates.pipelined.space import Pipelined, PipelinedTf32
from autosched.devices.catalogue import CATALOGUE
from autosched.devices.host import usable_cores
from autosched.devices.machine import Machine
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.half_precision import HALF_PRECISIONS, Float16
from autosched.workloads.kernel_list import read_kernel_list
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU, activation_of
from autosched.workloads.quantized import Quantized
from experiments import raw, sass
from experiments.common import RESNET50, publish
from tests.emulator import bank_conflicts

CARDS = ("a100", "a10", "h100")
PRECISIONS = ("fp16", "bf16", "tf32", "int8")
CUBED = Dense(1, 4096, 4096, 4096)

Product = Conv2d | Dense | BatchMatmul


def resnet50(batch: int) -> list[Product]:
    """Returns the list's kernels, as they stand and with the most that a model fuses into them."""
    convs = [k.workload for k in read_kernel_list(RESNET50) if isinstance(k.workload, Conv2d)]
    epilogues = Epilogue(), Epilogue.of(bias=True, residual=True, activation=RELU)
    return [replace(conv, batch=batch, epilogue=e) for conv in convs for e in epilogues]


def bert_base(batch: int, length: int) -> list[Product]:
    rows, heads = batch * length, 12 * batch
    biased, added = Epilogue.of(bias=True), Epilogue.of(bias=True, residual=True)
    return [
        Dense(1, rows, 768, 768, biased),
        Dense(1, rows, 768, 768, added),
        Dense(1, rows, 768, 2304, biased),
        Dense(1, rows, 768, 3072, Epilogue.of(bias=True, activation=activation_of("gelu"))),
        Dense(1, rows, 3072, 768, added),
        BatchMatmul(heads, length, 64, length),
        BatchMatmul(heads, length, length, 64),
    ]


def default_kernels(operation: Product, precision: str, card: str) -> list[CudaKernel]:
    """Returns the stages of the default schedule. The last has the main loop."""
    machine = Machine(CATALOGUE[card][0])
    space: Pipelined | PipelinedTf32
    if precision == "tf32":
        space = PipelinedTf32(operation, machine)
    elif precision == "int8":
        space = Pipelined(Quantized(operation=Float16.between_layers(operation).operation), machine)
    else:
        space = Pipelined(HALF_PRECISIONS[precision].between_layers(operation), machine)
    return kernels_of(space.program(space.default))


def inspected(operation: Product, precision: str, card: str) -> dict[str, int]:
    kernels = default_kernels(operation, precision, card)
    cubins = [nvrtc.compile_cubin(k.source(), CATALOGUE[card][0].arch) for k in kernels]
    conflicts, phases = bank_conflicts(kernels[-1])
    return {
        "registers": max(cubin.registers for cubin in cubins),
        "spills": any(cubin.spilled_bytes for cubin in cubins),
        "conflicts": conflicts,
        "phases": phases,
    }


def main_loop_row(precision: str, card: str) -> raw.Result:
    (kernel,) = default_kernels(CUBED, precision, card)
    arch = CATALOGUE[card][0].arch
    cubin = nvrtc.compile_cubin(kernel.source(), arch)
    loop = sass.main_loop(cubin.image)
    return {
        "precision": precision,
        "arch": arch,
        "mma": sass.count(loop, sass.MMA),
        "shared_loads": sass.count(loop, sass.SHARED_LOADS),
        "instructions": loop.total(),
        "barriers": loop["BAR"],
        "registers": cubin.registers,
        "spilled_bytes": cubin.spilled_bytes,
    }


def default_rows(precisions: list[str]) -> list[raw.Result]:
    sets = {
        "ResNet-50, batch 1": resnet50(1),
        "ResNet-50, batch 64": resnet50(64),
        "BERT-base": [*bert_base(1, 128), *bert_base(1, 384), *bert_base(64, 128)],
    }
    rows = []
    with ProcessPoolExecutor(usable_cores()) as workers:
        for precision, (name, operations) in product(precisions, sets.items()):
            served = [o for o in operations if precision != "int8" or o.op != BatchMatmul.op]
            jobs = product(served, [precision], CARDS)
            found = list(workers.map(inspected, *zip(*jobs, strict=True)))
            totals = {key: sum(each[key] for each in found) for key in found[0]}
            totals["registers"] = max(each["registers"] for each in found)
            rows.append({"kernels": name, "precision": precision, "built": len(found), **totals})
            print(rows[-1], flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--only-main-loop", action="store_true")
    options = parser.parse_args()
    started = time.time()
    toolchain = {"toolchain": nvrtc.toolchain()}
    loops = [main_loop_row(*pair) for pair in product(options.precision, CARDS)]
    ratios = {f"{r['precision']} {r['arch']}": r["mma"] / r["shared_loads"] for r in loops}
    publish("tensor-core-loop", started, toolchain | {"rows": loops}, ratios)
    if not options.only_main_loop:
        rows = default_rows(options.precision)
        faults = {key: sum(row[key] for row in rows) for key in ("spills", "conflicts")}
        publish("tensor-core-defaults", started, toolchain | {"rows": rows}, faults)


if __name__ == "__main__":
    main()

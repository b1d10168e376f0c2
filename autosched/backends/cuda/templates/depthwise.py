"""Holds the template for FP16, BF16 and INT8 convolutions in which a filter reads one channel.

Tensor cores have nothing to sum there. A thread takes neighbouring channels of one pixel.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.backends.cuda.elements import WIDEST_ACCESS, pack_type, widened
from autosched.backends.cuda.finish import Finish
from autosched.backends.cuda.source import CudaKernel, typed_kernel
from autosched.backends.cuda.text import (
    Text,
    digits,
    flat_index,
    image_digits,
    image_index,
    thread_index,
    total,
)
from autosched.devices.machine import Machine
from autosched.spaces.program import (
    OUTPUT,
    ChannelBlocks,
    Packing,
    PackingStep,
    Program,
    Stage,
    packings_of,
    rounding_to,
)
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.quantized import Quantized
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import CHANNELS_LAST, DType, Tensor

_THREADS_THAT_FILL_AN_SM = 512
_MOST_UNROLLED_TAPS = 49


@dataclass(frozen=True)
class FiltersLast(Packing):
    dtype: DType

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        return [("transpose", (1, 2, 3, 0)), *rounding_to(self.dtype)]


def is_channelwise(workload: Workload) -> bool:
    return isinstance(workload, Conv2d) and workload.groups > 1 and workload.group_channels == 1


class NarrowDepthwise(Space):
    template = "cuda.narrow_depthwise"
    version = 1
    takes_float16 = True
    workload: LowPrecision

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        is_narrow = isinstance(workload, LowPrecision) and is_channelwise(workload.operation)
        return is_narrow and "mma" in machine.device.features

    @property
    def library_precision(self) -> str:
        return self.workload.precision.upper()

    @property
    def _conv(self) -> Conv2d:
        assert isinstance(self.workload.operation, Conv2d)
        return self.workload.operation

    @property
    def _widest(self) -> int:
        conv = self._conv
        if not conv.depthwise or set(conv.layouts) != {CHANNELS_LAST}:
            return 1
        return math.gcd(conv.channels, WIDEST_ACCESS // self.itemsize)

    def _choices(self) -> Mapping[str, Iterable[int]]:
        widths = [width for width in (1, 2, 4, 8, 16) if width <= self._widest]
        return {"threads": (32, 64, 128, 256), "width": widths}

    def _valid(self, knobs: Columns) -> np.ndarray:
        return np.array(True)

    def _heuristic(self) -> dict[str, int]:
        filling = _THREADS_THAT_FILL_AN_SM * self.machine.device.sms
        return {"threads": 128, "width": min(8, max(2, self.workload.output.size // filling))}

    def _cost(self, knobs: Columns) -> GpuCost:
        taps = math.prod(self._conv.kernel)
        results = knobs["threads"] * knobs["width"]
        read = self.workload.tensor_bytes / self.workload.output.size * results
        return GpuCost(
            gpu=self.machine.device,
            threads=knobs["threads"],
            blocks=ceil_div(self.workload.output.size, results),
            accumulators=knobs["width"],
            fmas=taps * knobs["width"],
            unrolled=taps * knobs["width"],
            fetches=2 * taps,
            fetched_bytes=read,
            useful_fetched_bytes=read,
            stored_bytes=self.workload.output.dtype.itemsize * results,
            portable=0,
        )

    def program(self, schedule: Schedule) -> Program:
        workload, gpu = self.workload, self.machine.device
        packings = packings_of(workload.operands, gpu)
        packings["weights"] = FiltersLast(workload.dtype)
        width = min(schedule.knobs["width"], self._widest)  # A variant's layout may allow more.
        kernel = _kernel(workload, self._conv, schedule.knobs["threads"], width)
        core = Stage("core", kernel, tuple(workload.operands), (OUTPUT,))
        return Program((core,), packings, ChannelBlocks.of(workload.output, gpu), {})


def _kernel(workload: LowPrecision, conv: Conv2d, threads: int, width: int) -> CudaKernel:
    text = Text()
    tensors = workload.operands | {"weights": Tensor(conv.weights.shape, workload.dtype)}
    parameters = {name: f"input{number}" for number, name in enumerate(tensors)}
    output = workload.output
    count = output.size // width

    def load(name: str, index: str) -> None:
        kind = pack_type(text, tensors[name].dtype, width)
        text.add(f"const {kind} {name} = *(const {kind}*)&{parameters[name]}[{index}];")

    def value(name: str) -> str:
        return widened(text, f"{name}.at[own]", tensors[name].dtype)

    text.add(f"const auto at = {thread_index(threads, output.size)};")
    text.add(f"if (at >= {count}) return;")
    extents = conv.batch, conv.filters // width, *conv.out_image
    image, vector, *pixel = image_digits("at", output.layout, extents)
    text.add(f"const unsigned filter = {total([(vector, width)])};")
    finish = Finish(text, workload, parameters)
    factors = [value("data"), value("weights")]
    kind = "float"
    if isinstance(workload, Quantized):
        kind = "int"
        factors[0] = f"({factors[0]} - (int)data_zero)"
        if workload.asymmetric:
            load("weight_zeros", "filter")
            factors[1] = f"({factors[1]} - {value('weight_zeros')})"
    text.add(f"{kind} sums[{width}] = {{}};")
    taps = math.prod(conv.kernel)
    with text.loop("tap", taps, unrolled=taps <= _MOST_UNROLLED_TAPS, scoped=True) as tap:
        for axis, place in enumerate(digits(tap, conv.kernel)):
            terms = [(pixel[axis], conv.stride[axis]), (place, conv.dilation[axis])]
            text.add(f"const unsigned {'yx'[axis]} = {total(terms, -conv.padding[axis])};")
        text.add(f"if (y >= {conv.image[0]} || x >= {conv.image[1]}) continue;")
        source = image, f"filter / {conv.group_filters}", "y", "x"
        load("data", image_index(source, conv.layouts[0], conv.data.shape))
        load("weights", flat_index([tap, "filter"], [taps, conv.filters]))
        with text.loop("own", width, unrolled=True, scoped=True):
            text.add(f"sums[own] += {' * '.join(factors)};")
    for name in finish.operands:
        load(name, f"at * {width}" if name == "residual" else "filter")
    kind = pack_type(text, output.dtype, width)
    text.add(f"{kind} results;")
    with text.loop("own", width, unrolled=True, scoped=True):
        text.add(f"results.at[own] = {finish.stored('sums[own]', '{}.at[own]'.format)};")
    text.add(f"(({kind}*)output0)[at] = results;")
    return typed_kernel(text, [*tensors.values(), output], ceil_div(count, threads), threads)

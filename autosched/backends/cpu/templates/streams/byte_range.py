"""Writes the one pass that finds a tensor's range, and from it a scale and a zero point."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

from tvm import tirx

from autosched.backends.cpu.emitter import Emitter, load, resized
from autosched.devices.cpu import line_elements
from autosched.workloads.elements import MOST_BYTE
from autosched.workloads.quantized import QUANTIZATION
from autosched.workloads.tensor import FLOAT32, Tensor

_EXTREMES = {"llvm.vector.reduce.fmin": tirx.Min, "llvm.vector.reduce.fmax": tirx.Max}


@dataclass(frozen=True)
class ByteRangeCode:
    size: int
    width: int
    threads: int

    @property
    def extremes(self) -> Tensor:
        """Returns the buffer in which each thread has a cache line for its least and greatest."""
        return Tensor.flat(self.threads * line_elements(FLOAT32), FLOAT32)

    def lower(self) -> Any:
        code = Emitter(FLOAT32)
        line = line_elements(FLOAT32)
        width = min(self.width, self.size)
        data = code.parameter("data", self.size)
        output = code.parameter("output", QUANTIZATION.size)
        extremes = code.parameter("extremes", self.extremes.size)
        with code.loop(self.threads, parallel=True) as thread:
            found = code.registers(len(_EXTREMES), width)
            for place in range(len(_EXTREMES)):
                found[place] = code.constant(0.0, width)
            for at, lanes in code.vectors(self.size, width, thread, self.threads):
                values = code.let(resized(load(data, at, lanes), lanes, width))
                for place, extreme in enumerate(_EXTREMES.values()):
                    found[place] = extreme(values, found[place])  # It passes over a NaN.
            for place, reduction in enumerate(_EXTREMES):
                value = found[place]
                if width > 1:
                    value = tirx.call_llvm_pure_intrin(FLOAT32.name, reduction, value)
                code.store(extremes, thread * line + place, value, 1)
        lines = range(0, self.threads * line, line)
        low, high = (
            code.let(reduce(extreme, (load(extremes, start + place, 1) for start in lines)))
            for place, extreme in enumerate(_EXTREMES.values())
        )
        one, most = code.constant(1.0, 1), code.constant(float(MOST_BYTE), 1)
        step = code.let((high - low) / most)
        scale = code.let(tirx.Select(step > code.constant(0.0, 1), step, one))
        code.store(output, 0, scale, 1)
        code.store(output, 1, tirx.nearbyint(tirx.Min(-low / scale, most)), 1)
        return code.function()

"""Writes the loop nest of a resize.

for row of the output:          divided among the threads
  for each input row that it reads, unless the row before it did:
    stretch it to the new width, into a ring of rows that stays in the cache
  add up those rows of the ring, in whole vectors
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tvm import tirx

from autosched.backends.cpu.emitter import Emitter, Expr, load, splat, vector_type
from autosched.devices.cpu import staggered
from autosched.workloads.resize import Resize
from autosched.workloads.tensor import INT32, Tensor


@dataclass(frozen=True)
class ResizeCode:
    resize: Resize
    block: int
    lanes: int
    width: int  # The lanes in flight.
    threads: int

    @property
    def row_elements(self) -> int:
        return self.resize.out_image[1] * self.block

    @property
    def slot_elements(self) -> int:
        return staggered(self.row_elements, self.resize.dtype)

    @property
    def scratch(self) -> Tensor:
        """Returns the buffer of each thread's ring, which has a slot for each tap."""
        slots = self.threads * self.resize.taps[0]
        return Tensor.flat(slots * self.slot_elements, self.resize.dtype)

    def lower(self) -> Any:
        return _Writer(self).write()


class _Writer:
    def __init__(self, stage: ResizeCode) -> None:
        self.stage = stage
        self.resize = resize = stage.resize
        self.code = code = Emitter(resize.dtype)
        self.buffers = {
            name: code.parameter(name, tensor.size, tensor.dtype)
            for name, tensor in resize.operands.items()
        }
        self.output = code.parameter("output", resize.output.size)
        self.ring = code.parameter("scratch", stage.scratch.size)

    def write(self) -> Any:
        stage, resize, code = self.stage, self.resize, self.code
        taps = resize.taps[0]
        height = resize.out_image[0]
        rows = math.prod(resize.output_shape[:3]) // stage.block
        with code.loop(stage.threads, parallel=True) as thread:
            held_rows = code.stack_buffer(taps, INT32)
            for slot in range(taps):
                code.store(held_rows, slot, code.constant(-1, 1, INT32), lanes=1)
            with code.loop(*code.share(thread, stage.threads, rows)) as row:
                plane, y = code.divmod(row, height)
                starts = []
                for tap in range(taps):
                    place = _wide(load(self.buffers["row_places"], tap * height + y, 1))
                    source = code.let(plane * resize.image[0] + place)
                    # An output's rows are neighbours, so no two of them share a slot.
                    _, slot = code.divmod(source, taps)
                    starts.append(code.let((thread * taps + slot) * stage.slot_elements))
                    with code.when(tirx.NE(_wide(load(held_rows, slot, 1)), source)):
                        code.store(held_rows, slot, source.astype(INT32.name), lanes=1)
                        self._stretch(source * (resize.image[1] * stage.block), starts[-1])
                self._blend(starts, y, target=row * stage.row_elements)
        return code.function()

    def _stretch(self, source: Expr, target: Expr) -> None:
        code, block = self.code, self.stage.block
        data, places = self.buffers["data"], self.buffers["column_places"]
        width = self.resize.out_image[1]
        taps = [tap * width for tap in range(self.resize.taps[1])]
        source = code.let(source)
        if block == 1:
            for x, lanes in code.vectors(width, self.stage.lanes):
                columns = (_wide(load(places, tap + x, lanes), lanes) for tap in taps)
                values = [tirx.BufferLoad(data, [splat(source, lanes) + at]) for at in columns]
                total = self._weighted(values, "column", x, lanes, step=1)
                code.store(self.ring, target + x, total, lanes)
            return
        with code.loop(width) as x:
            starts = [code.let(source + _wide(load(places, tap + x, 1)) * block) for tap in taps]
            for at, lanes in code.vectors(block, self.stage.width):
                values = [load(data, start + at, lanes) for start in starts]
                total = self._weighted(values, "column", x, lanes, step=0)
                code.store(self.ring, target + x * block + at, total, lanes)

    def _blend(self, starts: Sequence[Expr], y: Expr, target: Expr) -> None:
        for at, lanes in self.code.vectors(self.stage.row_elements, self.stage.width):
            values = [load(self.ring, start + at, lanes) for start in starts]
            total = self._weighted(values, "row", y, lanes, step=0)
            self.code.store(self.output, target + at, total, lanes)

    def _weighted(self, values: Sequence[Expr], axis: str, at: Expr, lanes: int, step: int) -> Expr:
        """Returns the sum of the taps' values. With a `step` of 0, the lanes share each weight."""
        name = f"{axis}_weights"
        if name not in self.buffers:
            return values[0]
        _, length = self.resize.constants[name].shape
        terms = (
            value * load(self.buffers[name], tap * length + at, lanes, step)
            for tap, value in enumerate(values)
        )
        return reduce(tirx.Add, terms)


def _wide(places: Expr, lanes: int = 1) -> Expr:
    return tirx.Cast(vector_type("int64", lanes), places)

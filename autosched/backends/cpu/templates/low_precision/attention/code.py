"""Writes attention for one chunk of queries at a time, whose scores never leave the cache.

for thread, head, chunk of queries:
  scores = scale * queries @ keys + mask
  powers = exp(scores - their row's maximum)    rounded to what the instruction takes
  output = powers @ values / their row's sum
"""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from autosched.backends.cpu.conversions import from_float32, rounded_to_bfloat16, to_float32
from autosched.backends.cpu.emitter import Emitter, Expr, joined, load, load_vectors, splat
from autosched.backends.cpu.templates.low_precision.panels import Panels
from autosched.backends.cpu.templates.low_precision.sweeps import Rows, Sweeper, Task
from autosched.backends.cpu.vector_math import apply_function
from autosched.devices.cpu import staggered
from autosched.workloads.attention import Attention
from autosched.workloads.tensor import BFLOAT16, FLOAT32, DType, Tensor


@dataclass(frozen=True)
class AttentionCore:
    workload: Attention
    scoring: Panels
    mixing: Panels

    @property
    def products(self) -> dict[str, Panels]:
        """Returns each product by the name of its right-hand factor, which comes packed."""
        return {"keys": self.scoring, "values": self.mixing}

    @property
    def row_strides(self) -> dict[str, tuple[int, DType]]:
        """Returns what each query takes of each scratch buffer."""
        factor = self.scoring.dot.broadcast
        return {
            "panel": (self.scoring.row_stride, factor),
            "scores": (self.mixing.row_stride, FLOAT32),
            "powers": (self.mixing.row_stride, factor),
            "inverse_sums": (1, FLOAT32),
        }

    def thread_length(self, name: str) -> int:
        stride, dtype = self.row_strides[name]
        return staggered(self.scoring.chunk_rows * stride, dtype)

    @property
    def scratch(self) -> dict[str, Tensor]:
        return {
            name: Tensor.flat(self.scoring.threads * self.thread_length(name), dtype)
            for name, (_, dtype) in self.row_strides.items()
        }

    def lower(self) -> Any:
        return _AttentionWriter(self).write()


class _AttentionWriter:
    def __init__(self, core: AttentionCore) -> None:
        self.core = core
        self.dot = core.scoring.dot
        self.code = code = Emitter(FLOAT32)
        packed = {name: panels.weights for name, panels in core.products.items()}
        tensors = core.workload.inputs | packed | {"output": core.workload.output} | core.scratch
        self.buffers = {name: code.parameter(name, t.size, t.dtype) for name, t in tensors.items()}
        self.scorer, self.mixer = (
            Sweeper(code, panels, self.buffers[name]) for name, panels in core.products.items()
        )

    def write(self) -> Any:
        with self.scorer.tasks() as task:
            with self.code.loop(task.rows) as row:
                self._copy_query(task, row)
            self._score(task)
            with self.code.loop(task.rows) as row:
                self._exponentiate(task, row)
            self._mix(task)
        return self.code.function()

    def _rows(self, name: str, task: Task) -> Rows:
        stride, _ = self.core.row_strides[name]
        return Rows(self.buffers[name], task.thread * self.core.thread_length(name), stride)

    def _copy_query(self, task: Task, row: Expr) -> None:
        code, dot, panel = self.code, self.dot, self._rows("panel", task)
        queries = self.core.workload.inputs["queries"]
        depth = queries.shape[-1]
        source = code.let((task.first_row + row) * depth)
        target = code.let(panel.origin + row * panel.stride)
        for at, lanes in code.vectors(depth, dot.lanes):
            values = load(self.buffers["queries"], source + at, lanes)
            if queries.dtype != dot.broadcast:
                numbers = to_float32(code, values, queries.dtype, lanes)
                values = self._narrowed(numbers, dot.broadcast, lanes)
            code.store(panel.buffer, target + at, values, lanes)
        if spare := self.core.scoring.depth - depth:
            code.store(panel.buffer, target + depth, code.constant(0, spare, dot.broadcast), spare)

    def _score(self, task: Task) -> None:
        code, lanes, scores = self.code, self.dot.lanes, self._rows("scores", task)
        scale = code.let(splat(load(self.buffers["scale"], 0, 1), lanes))
        mask = self._mask(task)
        for keys, column, width in self.scorer.column_tiles(task):
            for row, sums in self.scorer.sweep(task, self._rows("panel", task), keys, width):
                results = [values * scale for values in sums]
                if mask:
                    start = row.offset(mask.origin + column, mask.stride)
                    terms = load_vectors(mask.buffer, start, width, lanes)
                    results = [values + term for values, term in zip(results, terms, strict=True)]
                target = code.let(row.offset(scores.origin + column, scores.stride))
                for number, values in enumerate(results):
                    code.store(scores.buffer, target + number * lanes, values, lanes)

    def _mask(self, task: Task) -> Rows | None:
        workload = self.core.workload
        if not workload.masks:
            return None
        heads, rows, _, length = workload.scores.sizes
        number, _ = self.code.divmod(task.weight_set, heads // workload.masks)
        stride = length if workload.mask_rows > 1 else 0
        first_query = task.first_row - task.weight_set * rows
        origin = self.code.let(number * (workload.mask_rows * length) + first_query * stride)
        return Rows(self.buffers["mask"], origin, stride)

    def _exponentiate(self, task: Task, row: Expr) -> None:
        """Stores a row's powers and the inverse of their sum. Those past its end are zero."""
        code, mixing = self.code, self.core.mixing
        length, width = self.core.scoring.columns, mixing.row_vector
        scores, powers = self._rows("scores", task), self._rows("powers", task)
        source = code.let(scores.origin + row * scores.stride)
        target = code.let(powers.origin + row * powers.stride)
        if spare := -length % width:
            code.store(scores.buffer, source + length, code.constant(-math.inf, spare), spare)
        found = code.registers(1, width)

        found[0] = code.constant(-math.inf, width)
        with code.loop(code.opaque(mixing.row_vectors)) as vector:
            # It passes over a NaN, which reaches the sum through its own power.
            found[0] = tirx.Max(load(scores.buffer, source + vector * width, width), found[0])
        largest = code.let(splat(code.across_lanes(found[0], width, tirx.Max), width))

        exp = "rough_exp" if self.core.workload.dtype == BFLOAT16 else "exp"
        found[0] = code.constant(0, width)
        with code.loop(code.opaque(mixing.row_vectors)) as vector:
            shifted = load(scores.buffer, source + vector * width, width) - largest
            values = code.let(apply_function(code, width, exp, shifted))
            found[0] = found[0] + values
            factors = self._narrowed(values, self.dot.broadcast, width)
            code.store(powers.buffer, target + vector * width, factors, width)
        inverse = code.constant(1, 1) / code.across_lanes(found[0], width, tirx.Add)
        inverses = self._rows("inverse_sums", task)
        code.store(inverses.buffer, inverses.origin + row, inverse, 1)

    def _mix(self, task: Task) -> None:
        code, lanes, output = self.code, self.dot.lanes, self.core.workload.output
        inverses, columns = self._rows("inverse_sums", task), self.core.mixing.columns
        for values, column, width in self.mixer.column_tiles(task):
            target = code.let(task.first_row * columns + column)
            for row, sums in self.mixer.sweep(task, self._rows("powers", task), values, width):
                inverse = splat(load(inverses.buffer, row.offset(inverses.origin, 1), 1), lanes)
                results = [self._narrowed(vector * inverse, output.dtype, lanes) for vector in sums]
                offset = row.offset(target, columns)
                code.store(self.buffers["output"], offset, joined(results, width), width)

    def _narrowed(self, values: Expr, dtype: DType, lanes: int) -> Expr:
        if dtype == self.dot.vector == BFLOAT16:
            return rounded_to_bfloat16(self.code, values, lanes)
        return from_float32(self.code, values, dtype, lanes)

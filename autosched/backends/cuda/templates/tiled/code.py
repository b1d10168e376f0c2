"""Writes the CUDA text of a tiled schedule: fetch a step's operands together, then multiply."""

import math
from collections.abc import Mapping

from autosched.backends.cuda.formulas import finished, operand_sizes
from autosched.backends.cuda.source import CudaKernel
from autosched.backends.cuda.templates.tiled.tiling import MOST_UNROLLED_FETCHES, Staged, Tiling
from autosched.backends.cuda.text import Text, digits, flat_index, guarded, total, vector_type
from autosched.workloads.epilogue import Epilogue

# A thread with more sums than this keeps them in local memory, and unrolling only builds slower.
_MOST_UNROLLED_SUMS = 512
_REGISTER_LEVELS = ("outer", "inner", "virtual")


def tiled_kernel(tiling: Tiling, epilogue: Epilogue, title: str) -> CudaKernel:
    """Returns a kernel that takes data, weights, then any bias and residual.

    If the reduction is split, it writes each part's sums apart.
    """
    problem = tiling.problem
    sizes = [math.prod(d.extent for d in operand) for operand in problem.operands.values()]
    output = math.prod(problem.spatial.values())
    channels = math.prod(problem.spatial[axis] for axis in problem.bias_axes)
    sizes += operand_sizes(epilogue, channels=channels, results=output)
    grid, block = tiling.launch()
    return CudaKernel(
        sizes=(*sizes, output * tiling.split),
        shared=tuple((f"{name}_tile", box.padded_size) for name, box in tiling.staged.items()),
        statements=_Writer(tiling, epilogue).write(title),
        grid=grid,
        block=block,
        dtype=problem.dtype,
        barriers=2 * tiling.steps,
        portable=bool(tiling.knobs["portable"]),
    )


class _Writer:
    def __init__(self, tiling: Tiling, epilogue: Epilogue) -> None:
        self.tiling = tiling
        self.epilogue = epilogue
        self.text = Text()
        self.spatial = tiling.problem.spatial
        self.reduced = tiling.problem.reduced
        self.block: dict[str, str] = {}
        self.thread: dict[str, str] = {}
        self.part = "0"
        self.sum_loops = self._counts(self.spatial, *_REGISTER_LEVELS)
        self.rolled_sums = self.sum_loops if tiling.accumulators > _MOST_UNROLLED_SUMS else {}

    def write(self, title: str) -> str:
        tiling, text = self.tiling, self.text
        text.add(f"/* {title} */")
        self._locate()
        text.add(f"float sums[{tiling.accumulators}];")
        with text.loop("i", tiling.accumulators, unrolled=not self.rolled_sums) as index:
            text.add(f"sums[{index}] = 0.0f;")
        ahead = tiling.knobs["prefetch"] and tiling.steps > 1
        if ahead:
            for name, staged in tiling.staged.items():
                text.add(f"{_vector(staged)} {name}_next[{staged.rounds}];")
                self._fetch(staged, "0")
        with text.loop("step", tiling.steps, unrolled=False) as step:
            text.add("__syncthreads();")
            for staged in tiling.staged.values():
                self._stage(staged, None if ahead else step)
            text.add("__syncthreads();")
            if ahead:
                # The last step fetches itself again, which spares every step a branch.
                text.add(f"const int next = step < {tiling.steps - 1} ? step + 1 : step;")
                for staged in tiling.staged.values():
                    self._fetch(staged, "next")
            self._multiply()
        self._store()
        return str(text)

    def _locate(self) -> None:
        """Names this thread's block and place along each axis, and its rank in the block."""
        tiling, text = self.tiling, self.text
        for name, axes in zip("xyz", tiling.launch_axes(), strict=True):
            split = tiling.split if name == "x" else 1
            part, *blocks = digits(f"blockIdx.{name}", [split, *(tiling.count[a] for a in axes)])
            threads = digits(f"threadIdx.{name}", [tiling.level(a, "threads") for a in axes])
            if split > 1:
                self.part = text.let("part", part)
            for axis, block, thread in zip(axes, blocks, threads, strict=True):
                self.block[axis] = text.let(f"{axis}_block", block)
                self.thread[axis] = text.let(f"{axis}_thread", thread)
        _, sizes = tiling.launch()
        indices = [
            f"threadIdx.{name}" if n > 1 else "0" for name, n in zip("xyz", sizes, strict=True)
        ]
        text.add(f"const unsigned rank = {flat_index(indices[::-1], sizes[::-1])};")

    def _fetch(self, staged: Staged, step: str) -> None:
        with self.text.loop("turn", staged.rounds, unrolled=True, scoped=True) as turn:
            self._element(staged, turn)
            self.text.add(f"{staged.name}_next[{turn}] = {self._load(staged, step)};")

    def _stage(self, staged: Staged, step: str | None) -> None:
        """Fills shared memory from global memory, or with no `step` from what was prefetched."""
        text = self.text
        knobs = self.tiling.knobs
        unrolled = step is None or staged.rounds <= min(MOST_UNROLLED_FETCHES, knobs["unroll"])
        with text.loop("turn", staged.rounds, unrolled=unrolled, scoped=True) as turn:
            self._element(staged, turn)
            value = f"{staged.name}_next[{turn}]" if step is None else self._load(staged, step)
            text.add(f"const {_vector(staged)} value = {value};")
            place = total([("element", 1), (f"element / {staged.row}", staged.pad)])
            parts = (
                ["value"] if staged.width == 1 else [f"value.{c}" for c in "xyzw"[: staged.width]]
            )
            for lane, part in enumerate(parts):
                store = f"{staged.name}_tile[{total([(place, 1)], lane)}] = {part};"
                text.add(guarded(self._in_box(staged), store))

    def _element(self, staged: Staged, turn: str) -> None:
        terms = [("rank", staged.width), (turn, staged.width * self.tiling.threads)]
        self.text.add(f"const unsigned element = {total(terms)};")

    def _in_box(self, staged: Staged) -> list[str]:
        ragged = staged.size % (staged.width * self.tiling.threads)
        return [f"element < {staged.size}"] if ragged else []

    def _load(self, staged: Staged, step: str) -> str:
        """Returns the expression for one vector, which is zeros outside the tensor."""
        tiling = self.tiling
        counts = [tiling.count[axis] for axis in self.reduced]
        origin = self.block | dict(zip(self.reduced, digits(step, counts), strict=True))
        split_axis = tiling.split_axis
        origin[split_axis] = total([(self.part, tiling.count[split_axis]), (origin[split_axis], 1)])
        covered = {axis: tiling.covered(axis) for axis in tiling.extents}
        indices = []
        conditions = self._in_box(staged)
        inside = zip(staged.dimensions, digits("element", staged.box), staged.gaps, strict=True)
        for number, (dimension, digit, gap) in enumerate(inside):
            terms = [(origin[a], tiling.tile[a] * factor) for a, factor in dimension.factors]
            index = self.text.let(
                f"i{number}", total([*terms, (digit, gap)], dimension.offset), "unsigned"
            )
            indices.append(index)
            # The index is unsigned, so one before the start is also past the end.
            if dimension.offset or staged.reach(dimension, covered) >= dimension.extent:
                conditions.append(f"{index} < {dimension.extent}")
        parameter = f"input{list(tiling.staged).index(staged.name)}"
        address = flat_index(indices, [dimension.extent for dimension in staged.dimensions])
        value = f"{parameter}[{address}]"
        zero = "0.0f"
        if staged.width > 1:
            value = f"*(const {_vector(staged)}*)&{value}"
            zero = f"make_{_vector(staged)}({', '.join([zero] * staged.width)})"
        return f"{' && '.join(conditions)} ? {value} : {zero}" if conditions else value

    def _multiply(self) -> None:
        tiling = self.tiling
        counts = (
            self._counts(self.reduced, "outer")
            | self._counts(self.spatial, "outer")
            | self._counts(self.reduced, "inner")
            | self._counts(self.spatial, "inner", "virtual")
        )
        # Loops over sums must be unrolled to keep them in registers. The others are unrolled as
        # far as `unroll` multiplications allow, from the inside out.
        rolled = set(self.rolled_sums)
        work = tiling.accumulators
        for name in reversed(counts):
            if name not in self.sum_loops:
                work *= counts[name]
                if work > tiling.knobs["unroll"] or rolled:
                    rolled.add(name)
        with self.text.loops(counts, rolled) as at:
            factors = []
            for name, staged in tiling.staged.items():
                terms = [
                    (value, factor * stride)
                    for axis, stride in staged.strides.items()
                    for value, factor in self._within_tile(axis, at)
                ]
                factors.append(f"{name}_tile[{total(terms)}]")
            self.text.add(f"{self._sum(at)} += {' * '.join(factors)};")

    def _store(self) -> None:
        tiling, text = self.tiling, self.text
        extents = list(self.spatial.values())
        with text.loops(self.sum_loops, self.rolled_sums) as at:
            index = {}
            for axis in self.spatial:
                terms = [(self.block[axis], tiling.tile[axis]), *self._within_tile(axis, at)]
                index[axis] = text.let(f"{axis}_at", total(terms))
            tails = [f"{index[a]} < {n}" for a, n in self.spatial.items() if tiling.covered(a) > n]
            place = flat_index([self.part, *index.values()], [tiling.split, *extents])
            axes = tiling.problem.bias_axes
            channel = flat_index([index[a] for a in axes], [self.spatial[a] for a in axes])
            value = finished(
                self._sum(at), self.epilogue, first_input=2, channel=channel, place=place
            )
            text.add(guarded(tails, f"output0[{place}] = {value};"))

    def _counts(self, axes: Mapping[str, int], *levels: str) -> dict[str, int]:
        return {f"{a}_{level}": self.tiling.level(a, level) for level in levels for a in axes}

    def _within_tile(self, axis: str, at: Mapping[str, str]) -> list[tuple[str, int]]:
        terms = []
        factor = 1
        for level in ("inner", "outer", "threads", "virtual"):
            value = self.thread.get(axis) if level == "threads" else at.get(f"{axis}_{level}")
            terms.append((value or "0", factor))
            factor *= self.tiling.level(axis, level)
        return terms[::-1]

    def _sum(self, at: Mapping[str, str]) -> str:
        counters = [at[name] for name in self.sum_loops]
        return f"sums[{flat_index(counters, list(self.sum_loops.values()))}]"


def _vector(staged: Staged) -> str:
    return vector_type(staged.tiling.problem.dtype, staged.width)

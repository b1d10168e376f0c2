"""Writes what follows the main loop: joining a split reduction, the epilogue and the stores."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from autosched.backends.cuda.elements import pack_type
from autosched.backends.cuda.finish import Finish
from autosched.backends.cuda.templates.pipelined.blocking import PAIR, Blocking
from autosched.backends.cuda.templates.pipelined.gemm import Gemm
from autosched.backends.cuda.templates.pipelined.instructions import LANE_SUMS, QUAD
from autosched.backends.cuda.text import Text, digits, flat_index, guarded, is_wide, total
from autosched.workloads.conv2d import Conv2d

JOINING_BARRIERS = 2

_MOST_LOADED_SUMS = 192  # So many fit the registers, together with the thread's own.


def join_parts(text: Text, blocking: Blocking, arrivals: str) -> None:
    """Has each block store its sums, and the last to arrive add them up, always in one order.

    The others end here. The count of arrivals wraps to zero, ready for the next launch.
    """
    knobs = blocking.knobs
    tiles, parts, batch = blocking.grid
    kind = f"{blocking.gemm.mma.sums.c_name}{LANE_SUMS}"
    counts = {"down": knobs["m_tiles"], "across": knobs["n_tiles"]}
    extents = [batch * tiles, parts, *counts.values(), blocking.threads]

    def vector(part: str, at: Mapping[str, str]) -> str:
        index = flat_index(["tile", part, at["down"], "across", "threadIdx.x"], extents)
        return f"({kind}*)output1 + {index}"

    def lanes(at: Mapping[str, str]) -> list[str]:
        return [f"sums[{at['down']}][across][{own}]" for own in range(LANE_SUMS)]

    text.add(f"const unsigned tile = blockIdx.z * {tiles} + blockIdx.x;")
    with text.loops(counts) as at:
        text.add(f"__stcg({vector('blockIdx.y', at)}, make_{kind}({', '.join(lanes(at))}));")
        text.add(f"{' = '.join(lanes(at))} = 0;")
    text.add("__threadfence();")
    text.add("__syncthreads();")
    is_last = f"atomicInc((unsigned*)&{arrivals}[tile], {parts - 1}) == {parts - 1}"
    text.add(f"if (!__syncthreads_or(threadIdx.x == 0 && {is_last})) return;")
    text.add("__threadfence();")
    loops = {"down": knobs["m_tiles"], "part": parts, "across": knobs["n_tiles"]}
    rolled = ["part"] if (parts + 1) * blocking.sums > _MOST_LOADED_SUMS else []
    with text.loops(loops, rolled) as at:
        text.add(f"const {kind} loaded = __ldcg({vector('part', at)});")
        for target, member in zip(lanes(at), "xyzw", strict=True):
            text.add(f"{target} += loaded.{member};")


def lane_column(blocking: Blocking, across: str) -> str:
    """Returns the column of the first of a lane's two sums, in the instruction tile `across`."""
    run = blocking.run
    group = f"({across}) / {run // PAIR} * {QUAD * run}"
    within = f"({across}) % {run // PAIR} * {PAIR}"
    return f"start + warp_column + {group} + lane % {QUAD} * {run} + {within}"


def filter_index(gemm: Gemm, column: str) -> str:
    is_grouped = isinstance(gemm.product, Conv2d) and gemm.batch > 1
    return total([("blockIdx.z" if is_grouped else "0", gemm.columns), (column, 1)])


class Results:
    """Stores straight from the registers, where packing has put neighbouring columns together.

    A lane's results are pieces of its rows, each of which is one vector.
    """

    def __init__(
        self, text: Text, blocking: Blocking, finish: Finish, parameters: Mapping[str, str]
    ) -> None:
        self._text = text
        self._blocking = blocking
        self._gemm = blocking.gemm
        self._finish = finish
        self._parameters = parameters
        self._width = int(blocking.store_width)
        self._pieces = PAIR * blocking.knobs["n_tiles"] // self._width
        self._rows = 2 * blocking.knobs["m_tiles"]

    def prepare(self) -> None:
        """Declares what the epilogue reads, and loads it now if the registers have room."""
        for name in self._finish.operands:
            rows = self._rows if name == "residual" else 1
            self._text.add(f"{self._pack_of(name)} {name}[{self._pieces}][{rows}];")
        if self._blocking.loads_operands_early and self._finish.operands:
            with self._text.loop("piece", self._pieces, unrolled=True, scoped=True):
                self._load_piece()

    def store(self) -> None:
        with self._text.loop("piece", self._pieces, unrolled=True, scoped=True):
            if not self._blocking.loads_operands_early:
                self._load_piece()
            self._store_piece()

    def _pack_of(self, name: str) -> str:
        return pack_type(self._text, self._gemm.workload.operands[name].dtype, self._width)

    def _load_piece(self) -> None:
        """Loads with no branch, so that all the loads are in flight at once."""
        for name in self._finish.operands:
            rows, index = 1, filter_index(self._gemm, "n")
            if name == "residual":
                rows, index = self._rows, _output_index(self._gemm)
            with self._each_row(rows):
                source = f"*(const {self._pack_of(name)}*)&{self._parameters[name]}[{index}]"
                self._text.add(f"{name}[piece][row] = {source};")

    def _store_piece(self) -> None:
        text = self._text
        kind = pack_type(text, self._gemm.workload.output.dtype, self._width)

        def element_of(name: str) -> str:
            return f"{name}[piece][{'row' if name == 'residual' else 0}].at[own]"

        with self._each_row(self._rows) as conditions:
            text.add(f"{kind} results;")
            with text.loop("own", self._width, unrolled=True, scoped=True):
                value = "sums[row / 2][(first + own) / 2][row % 2 * 2 + (first + own) % 2]"
                text.add(f"results.at[own] = {self._finish.stored(value, element_of)};")
            store = f"*({kind}*)&output0[{_output_index(self._gemm)}] = results;"
            text.add(guarded(conditions, store))

    @contextmanager
    def _each_row(self, rows: int) -> Iterator[list[str]]:
        """Names a piece's row `m` and column `n`, and yields the conditions that it exists.

        Either is zero where it would be past the end.
        """
        text, gemm, blocking = self._text, self._gemm, self._blocking
        row = f"top + warp_row + row * 8 + lane / {QUAD}"
        column = f"{lane_column(blocking, 'first / 2')} + first % 2"
        axes = ("m", row, gemm.rows, blocking.rows), ("n", column, gemm.columns, blocking.columns)
        with text.loop("row", rows, unrolled=True, scoped=True):
            text.add(f"const int first = piece * {self._width};")
            conditions = []
            for name, place, size, tile in axes:
                if size % tile:
                    text.add(f"const bool has_{name} = {place} < {size};")
                    conditions.append(f"has_{name}")
                kept = f"has_{name} ? {place} : 0" if size % tile else place
                text.add(f"const unsigned {name} = {kept};")
            yield conditions


def _output_index(gemm: Gemm) -> str:
    product, output = gemm.product, gemm.workload.output
    if not isinstance(product, Conv2d):
        matrix = "blockIdx.z" if gemm.batch > 1 else "0"
        return flat_index([matrix, "m", "n"], [gemm.batch, gemm.rows, gemm.columns])
    channel = filter_index(gemm, "n")
    if gemm.has_channels_last(output):
        return total([("m", product.filters), (channel, 1)], wide=is_wide(output.size))
    pixels = math.prod(product.out_image)
    image, pixel = digits("m", [product.batch, pixels])
    return flat_index([image, channel, pixel], [product.batch, product.filters, pixels])

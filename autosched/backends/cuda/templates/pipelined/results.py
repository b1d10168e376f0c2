"""Writes what follows the main loop: joining a split reduction, the epilogue and the stores."""

import math
from collections.abc import Mapping

from autosched.backends.cuda.elements import pack_type
from autosched.backends.cuda.finish import Finish
from autosched.backends.cuda.templates.pipelined.blocking import PAIR, Blocking
from autosched.backends.cuda.templates.pipelined.gemm import Gemm
from autosched.backends.cuda.templates.pipelined.instructions import LANE_SUMS
from autosched.backends.cuda.text import Text, digits, flat_index, is_wide, total
from autosched.workloads.conv2d import Conv2d

JOINING_BARRIERS = 2

_MOST_UNROLLED_SUMS = 128
_QUAD = 4  # So many lanes share a row.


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
        return (
            f"({kind}*)output1 + {flat_index(['tile', part, *at.values(), 'threadIdx.x'], extents)}"
        )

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
    is_unrolled = parts * blocking.sums <= _MOST_UNROLLED_SUMS
    with text.loop("part", parts, unrolled=is_unrolled) as part, text.loops(counts) as at:
        text.add(f"const {kind} loaded = __ldcg({vector(part, at)});")
        for target, member in zip(lanes(at), "xyzw", strict=True):
            text.add(f"{target} += loaded.{member};")


def lane_column(blocking: Blocking, across: str) -> str:
    """Returns the column of the first of a lane's two sums, in the instruction tile `across`."""
    run = blocking.run
    group = f"({across}) / {run // PAIR} * {_QUAD * run}"
    within = f"({across}) % {run // PAIR} * {PAIR}"
    return f"start + warp_column + {group} + lane % {_QUAD} * {run} + {within}"


def filter_index(gemm: Gemm, column: str) -> str:
    is_grouped = isinstance(gemm.product, Conv2d) and gemm.batch > 1
    return total([("blockIdx.z" if is_grouped else "0", gemm.columns), (column, 1)])


def store_width(gemm: Gemm, run: int) -> int:
    """Returns how many results one store writes."""
    return math.gcd(run, gemm.columns) if gemm.has_channels_last(gemm.workload.output) else 1


def store_results(
    text: Text, blocking: Blocking, finish: Finish, parameters: Mapping[str, str]
) -> None:
    """Stores straight from the registers, where packing has put neighbouring columns together."""
    gemm, knobs = blocking.gemm, blocking.knobs
    workload = gemm.workload
    width = store_width(gemm, blocking.run)

    def load(name: str, index: str) -> None:
        kind = pack_type(text, workload.operands[name].dtype, width)
        text.add(f"const {kind} {name} = *(const {kind}*)&{parameters[name]}[{index}];")

    with text.loop("piece", PAIR * knobs["n_tiles"] // width, unrolled=True, scoped=True) as piece:
        text.add(f"const int first = {total([(piece, width)])};")
        text.add(f"const unsigned n = {lane_column(blocking, 'first / 2')} + first % 2;")
        if gemm.columns % blocking.columns:
            text.add(f"if (n >= {gemm.columns}) continue;")
        for name in finish.operands:
            if name != "residual":
                load(name, filter_index(gemm, "n"))
        with text.loop("row", 2 * knobs["m_tiles"], unrolled=True):
            text.add(f"const unsigned m = top + warp_row + row * 8 + lane / {_QUAD};")
            if gemm.rows % blocking.rows:
                text.add(f"if (m >= {gemm.rows}) continue;")
            text.add(f"const auto place = {_output_index(gemm)};")
            if "residual" in finish.operands:
                load("residual", "place")
            kind = pack_type(text, workload.output.dtype, width)
            text.add(f"{kind} results;")
            with text.loop("own", width, unrolled=True, scoped=True) as own:
                column = f"(first + {own})"
                value = f"sums[row / 2][{column} / 2][row % 2 * 2 + {column} % 2]"
                stored = finish.stored(value, lambda name: f"{name}.at[{own}]")
                text.add(f"results.at[{own}] = {stored};")
            text.add(f"*({kind}*)&output0[place] = results;")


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

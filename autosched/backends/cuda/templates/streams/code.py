"""Writes the CUDA text of the kernels that pass over their data once."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from autosched.backends.cuda.elements import WIDEST_ACCESS, narrowed, pack_type, widened
from autosched.backends.cuda.formulas import C_FUNCTIONS, finished, operand_sizes
from autosched.backends.cuda.source import CudaKernel, typed_kernel
from autosched.backends.cuda.text import (
    Text,
    digits,
    flat_index,
    guarded,
    image_digits,
    image_index,
    is_wide,
    thread_index,
    total,
)
from autosched.spaces.sums import PARTIAL_SUM_TERMS, is_long
from autosched.workloads.base import Workload
from autosched.workloads.concat import Concat
from autosched.workloads.contraction import Contraction
from autosched.workloads.elementwise import Elementwise
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.half_precision import HalfPrecision
from autosched.workloads.low_precision import operation_of
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.reduction import Reduction
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import Tensor

_LOWEST = "-__int_as_float(0x7f800000)"
_JOINING_THREADS = 128
_COPYING_THREADS = 128


def _per_element(
    tensors: Sequence[Tensor],
    threads: int,
    items: int,
    values_at: Callable[[Text], Sequence[str]],
    portable: bool = False,
) -> CudaKernel:
    """Returns a kernel in which each thread writes `items` elements of each output.

    `values_at` gives each output's element whose index is `at`.
    """
    text = Text()
    sizes = [tensor.size for tensor in tensors]
    count, dtype = sizes[-1], tensors[-1].dtype
    kind = "long long" if is_wide(max(sizes)) else "unsigned"
    with text.loop("item", items, unrolled=True) as item:
        terms = [("blockIdx.x", threads * items), (item, threads), ("threadIdx.x", 1)]
        text.add(f"const {kind} wanted = {total(terms, wide=is_wide(count))};")
        # Threads past the end work out the last element again, and do not store it.
        text.add(f"const {kind} at = wanted < {count} ? wanted : {count - 1};")
        values = values_at(text)
        for number, value in enumerate(values):
            text.add(f"if (wanted < {count}) output{number}[at] = {narrowed(text, value, dtype)};")
    return CudaKernel(
        sizes=tuple(sizes),
        mixed=tuple(tensor.dtype for tensor in tensors),
        shared=(),
        statements=str(text),
        grid=(ceil_div(count, threads * items), 1, 1),
        block=(threads, 1, 1),
        dtype=dtype,
        portable=portable,
        outputs=len(values),
    )


def _tensors(workload: Workload) -> list[Tensor]:
    return [*workload.inputs.values(), workload.output, *workload.further_outputs.values()]


def elementwise_kernel(workload: Elementwise, threads: int, items: int) -> CudaKernel:
    def values_at(text: Text) -> list[str]:
        index = digits("at", workload.shape)
        values = []
        for number, view in enumerate(workload.views):
            terms = zip(index, view.strides, strict=True)
            place = total(terms, view.offset, wide=is_wide(view.size))
            values.append(widened(text, f"input{number}[{place}]", view.dtype))
        values += (f"({number!r}f)" for number in workload.literals)
        for function, arguments in workload.steps:
            formula = C_FUNCTIONS[function].format(*(values[number] for number in arguments))
            values.append(text.let(f"v{len(values)}", formula, "float"))
        return [values[-1], *(values[number] for number in workload.further_results)]

    return _per_element(_tensors(workload), threads, items, values_at)


def concat_kernel(workload: Concat, threads: int, items: int) -> CudaKernel:
    def values_at(text: Text) -> list[str]:
        row, column = digits("at", workload.output_shape)
        text.add("float value = 0.0f;")
        ends = accumulate(workload.widths)
        for number, (width, end) in enumerate(zip(workload.widths, ends, strict=True)):
            start = end - width
            place = total([(row, width), (column, 1)], -start)
            inside = [f"{column} >= {start}"] if start > 0 else []
            inside.append(f"{column} < {end}")
            element = widened(text, f"input{number}[{place}]", workload.dtype)
            text.add(guarded(inside, f"value = {element};"))
        return ["value"]

    return _per_element(_tensors(workload), threads, items, values_at)


def pool_kernel(workload: Pool2d | HalfPrecision, threads: int, items: int) -> CudaKernel:
    pool = operation_of(workload)
    assert isinstance(pool, Pool2d)

    def values_at(text: Text) -> list[str]:
        pixel, place = _pooled_places(pool)
        text.add(f"float value = {_LOWEST if pool.function == 'max' else '0.0f'};")
        counted = pool.function == "mean" and any(pool.padding)
        if counted:
            text.add("int terms = 0;")
        with _terms(text, pool.function, math.prod(pool.kernel)) as (term, inside):
            for axis, tap in enumerate(digits(term, pool.kernel)):
                terms = [(pixel[axis], pool.stride[axis]), (tap, pool.dilation[axis])]
                text.add(f"const unsigned i{axis} = {total(terms, -pool.padding[axis])};")
            inside += [
                f"i{axis} < {pool.image[axis]}" for axis in (0, 1) if any(pool.padding[axis::2])
            ]
            element = widened(text, f"input0[{place}]", workload.inputs["data"].dtype)
            text.add(guarded(inside, f"value = {_combined(pool.function, 'value', element)};"))
            if counted:
                text.add(guarded(inside, "++terms;"))
        divisor = "terms" if counted else math.prod(pool.kernel)
        return ["value" if pool.function == "max" else f"value / {divisor}"]

    return _per_element(_tensors(workload), threads, items, values_at)


def _pooled_places(pool: Pool2d) -> tuple[list[str], str]:
    """Returns the pixel of the result `at`, and the index of its input at the pixel `i0`, `i1`."""
    if pool.is_plain:
        planes = pool.batch * pool.channels
        plane, *pixel = digits("at", [planes, *pool.out_image])
        return pixel, flat_index([plane, "i0", "i1"], [planes, *pool.image])
    source, target = pool.layouts
    image, channel, *pixel = image_digits("at", target, pool.output_shape)
    return pixel, image_index([image, channel, "i0", "i1"], source, pool.data.shape)


def copying_kernel(tensor: Tensor) -> CudaKernel:
    """Returns a kernel that copies a tensor of any type, in the widest vectors that divide it."""
    text = Text()
    width = math.gcd(tensor.size, WIDEST_ACCESS // tensor.dtype.itemsize)
    count = tensor.size // width
    kind = pack_type(text, tensor.dtype, width)
    text.add(f"const auto at = {thread_index(_COPYING_THREADS, count)};")
    text.add(f"if (at < {count}) (({kind}*)output0)[at] = ((const {kind}*)input0)[at];")
    return typed_kernel(text, [tensor, tensor], ceil_div(count, _COPYING_THREADS), _COPYING_THREADS)


def joining_kernel(problem: Contraction, parts: int, epilogue: Epilogue) -> CudaKernel:
    """Adds up the parts of a split reduction, always in the same order, and finishes them."""
    extents = list(problem.spatial.values())
    count = math.prod(extents)
    channels = [problem.spatial[axis] for axis in problem.bias_axes]

    def values_at(text: Text) -> list[str]:
        text.add("float value = 0.0f;")
        with text.loop("part", parts, unrolled=True) as part:
            text.add(f"value += input0[{flat_index([part, 'at'], [parts, count])}];")
        index = dict(zip(problem.spatial, digits("at", extents), strict=True))
        channel = flat_index([index[axis] for axis in problem.bias_axes], channels)
        return [finished("value", epilogue, first_input=1, channel=channel, place="at")]

    added = operand_sizes(epilogue, channels=math.prod(channels), results=count)
    tensors = [Tensor.flat(size, problem.dtype) for size in (parts * count, *added, count)]
    return _per_element(
        tensors, threads=_JOINING_THREADS, items=1, values_at=values_at, portable=True
    )


def reduction_kernel(workload: Reduction, threads: int, team: int) -> CudaKernel:
    """Returns a kernel in which a team of threads shares each result, and adds up in a tree."""
    text = Text()
    function = workload.function
    results = workload.outer * workload.inner
    teams = threads // team
    # Neighbouring threads read neighbouring elements.
    if workload.inner == 1:
        mine, member = digits("threadIdx.x", [teams, team])
        gap = 1
    else:
        member, mine = digits("threadIdx.x", [team, teams])
        gap = teams
    text.add(f"const unsigned member = {member};")
    text.add(f"const unsigned at = {total([('blockIdx.x', teams), (mine, 1)])};")
    outer, inner = digits("at", [workload.outer, workload.inner])
    text.add(f"float value = {_LOWEST if function == 'max' else '0.0f'};")
    with _terms(text, function, ceil_div(workload.length, team)) as (turn, _):
        text.add(f"const unsigned term = {total([(turn, team), ('member', 1)])};")
        element = f"input0[{flat_index([outer, 'term', inner], workload.sizes)}]"
        inside = [f"at < {results}", f"term < {workload.length}"]
        text.add(guarded(inside, f"value = {_combined(function, 'value', element)};"))
    halves = [team >> shift for shift in range(1, team.bit_length())]
    for half in halves:
        text.add(f"if (member >= {half} && member < {2 * half}) shares[threadIdx.x] = value;")
        text.add("__syncthreads();")
        other = f"shares[threadIdx.x + {half * gap}]"
        text.add(f"if (member < {half}) value = {_combined(function, 'value', other)};")
    result = f"value / {workload.length}" if function == "mean" else "value"
    text.add(f"if (member == 0 && at < {results}) output0[at] = {result};")
    return CudaKernel(
        sizes=tuple(tensor.size for tensor in _tensors(workload)),
        shared=(("shares", threads),) if halves else (),
        statements=str(text),
        grid=(ceil_div(results, teams), 1, 1),
        block=(threads, 1, 1),
        dtype=workload.dtype,
        barriers=len(halves),
        portable=False,
    )


def _combined(function: str, value: str, other: str) -> str:
    return C_FUNCTIONS["max" if function == "max" else "add"].format(value, other)


@contextmanager
def _terms(text: Text, function: str, count: int) -> Iterator[tuple[str, list[str]]]:
    """Yields the number of each term that is to join `value`, and the conditions that it exists.

    A long sum is added up in partial sums, as `spaces.sums` describes.
    """
    if function == "max" or not is_long(count):
        with text.loop("turn", count, unrolled=not is_long(count)) as turn:
            yield turn, []
        return
    text.add("double whole = 0.0;")
    with text.loop("run", ceil_div(count, PARTIAL_SUM_TERMS), unrolled=False) as partial_sum:
        with text.loop("step", PARTIAL_SUM_TERMS, unrolled=True) as step:
            turn = text.let("turn", total([(partial_sum, PARTIAL_SUM_TERMS), (step, 1)]))
            yield turn, [f"turn < {count}"] if count % PARTIAL_SUM_TERMS else []
        text.add("whole += value;")
        text.add("value = 0.0f;")
    text.add("value = whole;")

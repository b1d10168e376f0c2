"""Writes the statements of a kernel. Its loops count up from zero to a literal."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeVar

from autosched.workloads.tensor import CHANNELS_LAST, DType

# From here on, an index and its tail might not fit an int.
_WIDE_ELEMENTS = 2**30

Term = tuple[str, int]  # An expression and its factor.
Axis = TypeVar("Axis")


class Text:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._definitions: dict[str, None] = {}
        self._depth = 1

    def __str__(self) -> str:
        return "".join([*self._definitions, *self._lines])

    def define(self, definition: str) -> None:
        """Puts a type or a lambda before all statements, once however often it is asked for."""
        self._definitions[f"  {definition}\n"] = None

    def add(self, statement: str) -> None:
        self._lines.append(f"{'  ' * self._depth}{statement}\n")

    def let(self, name: str, value: str, kind: str = "int") -> str:
        if value == "0" or value.isidentifier():
            return value
        self.add(f"const {kind} {name} = {value};")
        return name

    @contextmanager
    def loop(self, name: str, count: int, *, unrolled: bool, scoped: bool = False) -> Iterator[str]:
        """Yields the counter. A loop of one turn is left out, unless its names need a scope."""
        if count == 1 and not scoped:
            yield "0"
            return
        self.add("#pragma unroll" if unrolled else "#pragma unroll 1")
        with self._braces(f"for (int {name} = 0; {name} < {count}; ++{name}) "):
            yield name if count > 1 else "0"

    def branch(self, conditions: Sequence[str]) -> AbstractContextManager[None]:
        """Opens a scope that runs if all the conditions hold, unless there are none."""
        return self._braces(guarded(conditions, "")) if conditions else nullcontext()

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self.add(f"{head}{{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    @contextmanager
    def loops(
        self, counts: Mapping[str, int], rolled: Iterable[str] = ()
    ) -> Iterator[dict[str, str]]:
        with ExitStack() as nest:
            yield {
                name: nest.enter_context(self.loop(name, count, unrolled=name not in rolled))
                for name, count in counts.items()
            }


def total(terms: Iterable[Term], constant: int = 0, *, wide: bool = False) -> str:
    """Returns the expression for a sum of terms and a constant, in 64 bits if it is `wide`."""
    suffix = "LL" if wide else ""
    parts = []
    for value, factor in terms:
        if value != "0" and factor:
            scaled = f"{_enclosed(value)} * {factor}{suffix}"
            parts.append(scaled if wide or factor != 1 else value)
    if not parts:
        return str(constant)
    expression = " + ".join(parts)
    if constant:
        sign = "+" if constant > 0 else "-"
        expression += f" {sign} {abs(constant)}"
    return expression


def digits(number: str, radices: Sequence[int]) -> list[str]:
    """Returns the expression for each digit of a number. The last digit varies fastest.

    The number must not be negative, and must be less than the product of the radices.
    """
    found = []
    for place, radix in enumerate(radices):
        below = math.prod(radices[place + 1 :])
        digit = f"{_enclosed(number)} / {below}" if below > 1 else _enclosed(number)
        leading = math.prod(radices[:place]) == 1
        if radix == 1 or number == "0":
            found.append("0")
        elif leading:
            found.append(digit)
        else:
            found.append(f"{digit} % {radix}")
    return found


def flat_index(indices: Sequence[str], extents: Sequence[int]) -> str:
    strides = (math.prod(extents[place + 1 :]) for place in range(len(extents)))
    return total(zip(indices, strides, strict=True), wide=is_wide(math.prod(extents)))


def thread_index(threads: int, elements: int) -> str:
    """Returns a thread's number in the grid, wide enough to index so many elements."""
    return total([("blockIdx.x", threads), ("threadIdx.x", 1)], wide=is_wide(elements))


def image_digits(number: str, layout: str, shape: Sequence[int]) -> list[str]:
    """Returns the indices of an image's element. They and the shape are in the order NCHW."""
    stored = digits(number, _as_stored(layout, shape))
    by_axis = dict(zip(_as_stored(layout, "nchw"), stored, strict=True))
    return [by_axis[axis] for axis in "nchw"]


def image_index(indices: Sequence[str], layout: str, shape: Sequence[int]) -> str:
    """Undoes `image_digits`."""
    return flat_index(_as_stored(layout, indices), _as_stored(layout, shape))


def _as_stored(layout: str, nchw: Sequence[Axis]) -> list[Axis]:
    image, channel, *pixel = nchw
    return [image, *pixel, channel] if layout == CHANNELS_LAST else list(nchw)


def is_wide(elements: int) -> bool:
    return elements >= _WIDE_ELEMENTS


def index_type(elements: int) -> str:
    return "long long" if is_wide(elements) else "int"


def vector_type(dtype: DType, width: int) -> str:
    return dtype.c_name if width == 1 else f"{dtype.c_name}{width}"


def guarded(conditions: Sequence[str], statement: str) -> str:
    return f"if ({' && '.join(conditions)}) {statement}" if conditions else statement


def _enclosed(expression: str) -> str:
    return f"({expression})" if " + " in expression or " - " in expression else expression

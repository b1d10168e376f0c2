"""Reads and writes the sizes that a user gives a model, with `--shape` or `shapes=`."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from autosched.errors import InputError

Extent = int | range  # One size, or every size of a range.
Shapes = Mapping[str, Extent | str | Iterable[Extent | str]]

_EXTENT = re.compile(r"([0-9]{1,12})(?:\s*\.\.\s*([0-9]{1,12}))?")
_FORMS = (
    "write DIMENSION=SIZE, as in batch=1, DIMENSION=LOW..HIGH, as in length=1..512, "
    "or INPUT=SIZES, as in input=1x3x224x224 or input=1..8x3x224x224"
)


def read_flag(flag: str) -> tuple[str, Extent | tuple[Extent, ...]]:
    """Returns the name and the sizes in a flag's value, such as `input=1..8x3x224x224`."""
    name, _, text = flag.rpartition("=")
    try:
        if not name.strip():
            raise ValueError(_FORMS)
        extents = _from_text(text)
    except ValueError as error:
        raise InputError(f"cannot read --shape {flag!r}; {error}") from None
    return name.strip(), extents if len(extents) > 1 else extents[0]


def extents_of(shapes: Shapes) -> dict[str, tuple[Extent, ...]]:
    """Returns the sizes of each name in one form, in which a range of one size is that size."""
    found = {}
    for name, given in shapes.items():
        is_list = isinstance(given, Iterable) and not isinstance(given, str | range)
        parts: Any = given if is_list else [given]
        try:
            found[name] = tuple(extent for part in parts for extent in _from_value(part))
        except ValueError as error:
            raise InputError(f"cannot read the shape {given!r} of {name!r}; {error}") from None
    return found


def flag_values(shapes: Shapes) -> list[str]:
    """Returns a value of `--shape` for each name, in one spelling."""
    extents = extents_of(shapes)
    return [f"{name}={'x'.join(map(extent_text, extents[name]))}" for name in extents]


def extent_text(extent: Extent) -> str:
    if isinstance(extent, range):
        return f"{extent[0]}..{extent[-1]}"
    return str(extent) if extent else "0..0"


def ranged_names(shapes: Shapes) -> list[str]:
    """Returns the names that have a range among their sizes."""
    extents = extents_of(shapes)
    return [name for name in extents if any(isinstance(e, range) for e in extents[name])]


def _from_value(value: Any) -> tuple[Extent, ...]:
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, range):
        if value.step != 1 or value.start < 0 or not value:
            raise ValueError("a range needs a step of 1, at least one size, and none below 0")
        return (value if value[-1] > value[0] else value[0],)
    if not isinstance(value, Integral) or int(value) < 0:
        raise ValueError("give a size, a range such as range(1, 513), or a tuple of those")
    return (int(value),)


def _from_text(text: str) -> tuple[Extent, ...]:
    return tuple(map(_extent, re.split(r"\s*[x,]\s*", text.strip("[]() ").lower())))


def _extent(text: str) -> Extent:
    match = _EXTENT.fullmatch(text)
    # A lone 0 is more often a slip than a wish for an empty tensor, which 0..0 gives.
    if not match or (match[2] is None and int(match[1]) == 0):
        raise ValueError(_FORMS)
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high:
        raise ValueError(f"a range starts at its least size, as in {high}..{low}")
    return range(low, high + 1) if low < high else low

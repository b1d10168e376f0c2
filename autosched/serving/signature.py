"""Describes a model's inputs and outputs, and checks arrays against that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from autosched.errors import InputError

# An axis is a size, a dimension's name, the text of a formula, or None if the data decides.
Axis = int | str | None
Term = tuple[int, list[str]]  # A factor, and the dimensions that it multiplies.


@dataclass(frozen=True)
class Port:
    """Describes one input or output. Its shape is None if even its rank depends on the data."""

    name: str
    dtype: str
    shape: tuple[Axis, ...] | None

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        shape = fields["shape"]
        return cls(fields["name"], fields["dtype"], None if shape is None else tuple(shape))

    def __str__(self) -> str:
        return f"{_shown(self.name)}: {self.dtype}{_spelled(self.shape)}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    dimensions: dict[str, tuple[int, int]] = field(default_factory=dict)  # Both ends count.
    formulas: dict[str, list[Term]] = field(default_factory=dict)  # Those of the inputs' axes.

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        return cls(
            inputs=tuple(map(Port.from_dict, fields["inputs"])),
            outputs=tuple(map(Port.from_dict, fields["outputs"])),
            dimensions={name: (low, high) for name, (low, high) in fields["dimensions"].items()},
            formulas={
                text: [(factor, names) for factor, names in terms]
                for text, terms in fields["formulas"].items()
            },
        )

    def __str__(self) -> str:
        lines = [f"input  {port}" for port in self.inputs]
        lines += [f"output {port}" for port in self.outputs]
        for name, (low, high) in self.dimensions.items():
            lines.append(f"size   {_shown(name)}: {low}..{high}")
        return "\n".join(lines)

    def terms_of(self, axis: Axis) -> list[Term]:
        """Returns the terms whose sum is the size of an input's axis."""
        assert axis is not None
        if isinstance(axis, int):
            return [(axis, [])]
        return [(1, [axis])] if axis in self.dimensions else self.formulas[axis]

    def size_of(self, axis: Axis, sizes: Mapping[str, int]) -> int:
        """Returns the size of an input's axis, given that of each dimension."""
        terms = self.terms_of(axis)
        return sum(factor * math.prod(sizes[name] for name in names) for factor, names in terms)

    def checked(self, given: Mapping[str, Any]) -> list[np.ndarray]:
        """Returns the inputs in the model's order, or raises an error that names the fix."""
        if given.keys() != self._dtypes.keys():
            raise InputError(self._wrong_names(given))
        arrays = [_as_array(name, given[name], dtype) for name, dtype in self._dtypes.items()]
        self._check_shapes(arrays)
        return arrays

    @cached_property
    def _dtypes(self) -> dict[str, np.dtype]:
        return {port.name: np.dtype(port.dtype) for port in self.inputs}

    def _wrong_names(self, given: Mapping[str, Any]) -> str:
        faults = [f"the model has no input {name!r}" for name in given if name not in self._dtypes]
        faults += [f"the input {name!r} is missing" for name in self._dtypes if name not in given]
        wanted = "; ".join(map(str, self.inputs)) or "nothing"
        return f"{', and '.join(faults)}. Pass {wanted}"

    def _check_shapes(self, arrays: Sequence[np.ndarray]) -> None:
        sizes: dict[str, int] = {}
        owners: dict[str, Port] = {}
        derived = []
        for port, array in zip(self.inputs, arrays, strict=True):
            wanted, shape = port.shape or (), array.shape
            if shape == wanted:
                continue
            if len(shape) != len(wanted):
                raise InputError(self._wrong_shape(port, shape))
            for axis, size in zip(wanted, shape, strict=True):
                if axis == size:
                    continue
                if not isinstance(axis, str):
                    raise InputError(self._wrong_shape(port, shape))
                if axis in sizes:
                    if sizes[axis] != size:
                        raise InputError(
                            f"the inputs disagree on {axis!r}: it is {sizes[axis]} in "
                            f"{owners[axis].name!r} and {size} in {port.name!r}; give it one size"
                        )
                elif axis in self.dimensions:
                    self._check_range(port, axis, size)
                    sizes[axis], owners[axis] = size, port
                else:
                    derived.append((port, axis, size))
        for port, axis, size in derived:
            if size != (right := self.size_of(axis, sizes)):
                known = ", ".join(f"{name}={value}" for name, value in sizes.items())
                raise InputError(
                    f"the input {port.name!r} has {size} for its axis {axis}, which must be "
                    f"{right} where {known}"
                )

    def _check_range(self, port: Port, name: str, size: int) -> None:
        low, high = self.dimensions[name]
        if not low <= size <= high:
            raise InputError(
                f"{name!r} is {size} in the input {port.name!r}, and the library serves "
                f"{low}..{high}; pass a size in that range, or compile the model with "
                f"--shape {name}={min(low, size)}..{max(high, size)}"
            )

    def _wrong_shape(self, port: Port, shape: tuple[int, ...]) -> str:
        is_same_rank = len(shape) == len(port.shape or ())
        fix = "compile the model with a --shape that covers it" if is_same_rank else "reshape it"
        return (
            f"the input {port.name!r} has the shape {_spelled(shape)}; "
            f"pass {_spelled(port.shape)}, or {fix}"
        )


def _as_array(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"the input {name!r} is no array ({error}); pass one of {dtype}") from None
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "OSU":
        raise InputError(f"the input {name!r} holds no numbers; pass a NumPy array of {dtype}")
    raise InputError(
        f"the input {name!r} is {array.dtype}, and the model takes {dtype}; "
        f"convert it with numpy.asarray(..., '{dtype}')"
    )


def _spelled(shape: Sequence[Axis] | None) -> str:
    if shape is None:
        return "[...]"
    return f"[{', '.join('?' if axis is None else _shown(str(axis)) for axis in shape)}]"


def _shown(name: str) -> str:
    """Returns a name from the model as it can go to a terminal."""
    return name if name.isprintable() else repr(name)

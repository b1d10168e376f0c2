"""Gives the axes of a model's inputs the sizes and the ranges that the user asked for.

An axis with a range keeps its name, and the model's metadata holds what each name was given.
"""

import ast
import json
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from autosched.errors import InputError
from autosched.workloads.given_shapes import Extent, Shapes, extent_text, extents_of
from autosched.workloads.ranges import Dimension, Size, UnknownSizeError

_KEY = "autosched.dimensions"
_MOST_FORMULA_CHARACTERS = 200
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def ranges_of(model: onnx.ModelProto) -> list[Dimension]:
    """Returns the dimensions of the model's inputs that have a range, in order of appearance."""
    sizes = (size for shape in input_shapes(model).values() for size in shape)
    found = (d for size in sizes if isinstance(size, Size) for d in sorted(size.dimensions))
    return list(dict.fromkeys(found))


def input_shapes(model: onnx.ModelProto) -> dict[str, tuple[Any, ...]]:
    """Returns the shape of each input, in integers and in `Size`s."""
    stored: dict[str, list[int]] = next(
        (json.loads(e.value) for e in model.metadata_props if e.key == _KEY), {}
    )
    sizes = {name: _size(name, *bounds) for name, bounds in stored.items()}

    def size_of(axis: Any) -> Any:
        size = _named_size(axis.dim_param, sizes)
        return axis.dim_value if size is None else size

    return {entry.name: tuple(map(size_of, _axes(entry))) for entry in model.graph.input}


def store_ranges(model: onnx.ModelProto, extents: Mapping[str, Extent]) -> None:
    """Keeps the named sizes in the model if any is a range, and drops those that it came with."""
    others = [entry for entry in model.metadata_props if entry.key != _KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(others)
    if any(isinstance(extent, range) for extent in extents.values()):
        bounds = {name: _bounds(extent) for name, extent in extents.items()}
        model.metadata_props.add(key=_KEY, value=json.dumps(bounds))


def fix_shapes(path: Path, graph: onnx.GraphProto, shapes: Shapes) -> dict[str, Extent]:
    """Fixes each axis that has one size, and returns the size or the range of each name."""
    extents = _apply_given_shapes(path, graph, shapes)
    extents |= _derived_extents(path, graph, extents)
    _fix_named_axes(path, graph, extents)
    # Stored shapes may hold the sizes that the model was exported with.
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return extents


def _axes(entry: onnx.ValueInfoProto) -> Any:
    return entry.type.tensor_type.shape.dim


def _axis_names(graph: onnx.GraphProto) -> set[str]:
    return {axis.dim_param for entry in graph.input for axis in _axes(entry)} - {""}


def _bounds(extent: Extent) -> tuple[int, int]:
    return (extent[0], extent[-1]) if isinstance(extent, range) else (extent, extent)


def _size(name: str, low: int, high: int) -> Any:
    return low if low == high else Size.of(Dimension(name, low, high))


def _sizes(extents: Mapping[str, Extent]) -> dict[str, Any]:
    return {name: _size(name, *_bounds(extent)) for name, extent in extents.items()}


def _formula(name: str) -> ast.expr | None:
    """Returns the syntax of a name such as `past + length`, which is only ever walked."""
    try:
        return ast.parse(name, mode="eval").body if len(name) < _MOST_FORMULA_CHARACTERS else None
    except (SyntaxError, ValueError):
        return None


def _parts(name: str) -> set[str]:
    formula = _formula(name)
    if not isinstance(formula, ast.BinOp):
        return set()
    return {part.id for part in ast.walk(formula) if isinstance(part, ast.Name)}


def _named_size(name: str, sizes: Mapping[str, Any]) -> Any:
    """Returns the size that a name was given or that follows from its parts, or else None."""

    def value(formula: ast.expr | None) -> Any:
        match formula:
            case ast.Name(id=part):
                return sizes[part]
            case ast.Constant(value=int(number)):
                return number
            case ast.BinOp(left=left, op=sign, right=right):
                return _ARITHMETIC[type(sign)](value(left), value(right))
        raise UnknownSizeError(name)

    if name in sizes or not _parts(name):
        return sizes.get(name)
    try:
        return value(_formula(name))
    except (KeyError, TypeError, ArithmeticError):
        return None


def _apply_given_shapes(path: Path, graph: onnx.GraphProto, shapes: Shapes) -> dict[str, Extent]:
    """Shapes the inputs that `shapes` names, and returns what it gives to named axes."""
    inputs = {entry.name: entry for entry in graph.input}
    named = _axis_names(graph)
    named |= {part for name in named for part in _parts(name)}
    extents: dict[str, Extent] = {}
    for name, given in extents_of(shapes).items():
        if name in inputs:
            pairs = _shape_input(path, inputs[name], given, taken=named)
        elif name in named and len(given) == 1:
            pairs = [(name, given[0])]
        else:
            raise InputError(
                f"{path}: --shape names {name!r}, which needs to be an input with all its sizes "
                f"or a dimension with one size or range; "
                f"this model has {', '.join([*inputs, *sorted(named)])}"
            )
        for dimension, extent in pairs:
            earlier = extents.get(dimension, extent)
            if earlier != extent and range in (type(earlier), type(extent)):
                raise InputError(
                    f"{path}: --shape gives {dimension!r} both {extent_text(earlier)} and "
                    f"{extent_text(extent)}; give it one range"
                )
            extents[dimension] = extent
    return extents


def _shape_input(
    path: Path, entry: onnx.ValueInfoProto, given: Sequence[Extent], taken: set[str]
) -> list[tuple[str, Extent]]:
    """Gives an input all its sizes, and returns those of its named axes."""
    axes = _axes(entry)
    while len(axes) < len(given) and not any(a.dim_value or a.dim_param for a in axes):
        axes.add()
    fixed = [max(0, axis.dim_value) for axis in axes]
    fits = len(fixed) == len(given) and all(
        size in (0, extent) for size, extent in zip(fixed, given, strict=True)
    )
    if not fits:
        form = "x".join(str(size or "?") for size in fixed)
        raise InputError(f"{path}: --shape for {entry.name!r} must have the form {form}")
    pairs = []
    for number, (axis, extent) in enumerate(zip(axes, given, strict=True)):
        if isinstance(extent, range) and not axis.dim_param:
            axis.dim_param = f"{entry.name}_{number}"
            while axis.dim_param in taken:
                axis.dim_param += "_"
        if axis.dim_param:
            pairs.append((axis.dim_param, extent))
        if not isinstance(extent, range):
            axis.dim_value = extent
    return pairs


def _derived_extents(
    path: Path, graph: onnx.GraphProto, extents: Mapping[str, Extent]
) -> dict[str, Extent]:
    """Returns a range of its own for each formula with a part that no input's axis tells."""
    names = _axis_names(graph)
    sizes = _sizes(extents)
    derived: dict[str, Extent] = {}
    for name in sorted(names):
        size = _named_size(name, sizes)
        if size is not None and size < 0:
            raise InputError(f"{path}: --shape makes the dimension {name!r} negative")
        if isinstance(size, Size) and not {d.name for d in size.dimensions} <= names:
            derived[name] = range(max(0, size.low), size.high + 1)
    return derived


def _fix_named_axes(path: Path, graph: onnx.GraphProto, extents: Mapping[str, Extent]) -> None:
    """Gives each named axis of one size that size, and refuses the model if any axis is open."""
    sizes = _sizes(extents)
    names = _axis_names(graph)
    open_axes = {}
    for entry in graph.input:
        if not entry.type.tensor_type.HasField("shape"):
            open_axes[f"the shape of {entry.name!r}"] = f"--shape {entry.name}=SIZES"
        axes = _axes(entry)
        for number, axis in enumerate(axes):
            name = axis.dim_param
            size = _named_size(name, sizes)
            if isinstance(size, int):
                axis.dim_value = size
            elif name and size is None:
                parts = _parts(name)
                waits = parts - sizes.keys() and parts <= names | sizes.keys()
                if not waits:  # Else the flags for its parts settle it too.
                    flag = f"'{name}=SIZE'" if parts else f"{name}=SIZE"
                    open_axes[repr(name)] = f"--shape {flag}"
            elif not name and (axis.dim_value < 0 or not axis.HasField("dim_value")):
                form = "x".join(str(a.dim_value) if a.dim_value > 0 else "SIZE" for a in axes)
                open_axes[f"axis {number} of {entry.name!r}"] = f"--shape {entry.name}={form}"
    if open_axes:
        raise InputError(
            f"{path} has dynamic dimensions: {', '.join(open_axes)}. "
            f"Fix them with {' '.join(dict.fromkeys(open_axes.values()))}. "
            "Any SIZE may be a range, such as 1..512"
        )

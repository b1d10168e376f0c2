"""Reads the real inputs of `--inputs`."""

import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from autosched.compile.guard.sample import Arrays, Sample
from autosched.compile.guard.sizes import Sizes, sizes_text
from autosched.errors import InputError
from autosched.graph.onnx.walk import input_types
from autosched.workloads.ranges import Size, is_fixed, largest, smallest

_HOW = "write it with numpy.savez(FILE, NAME=array), with one array for each input"


def read_samples(path: Path, model: onnx.ModelProto) -> list[Sample]:
    arrays = _read_inputs(path, model)
    stacks = {}
    for name, (shape, dtype) in input_types(model).items():
        where = f"{path}: {name!r}"
        stacks[name] = _converted(_stacked(arrays[name], shape, where), dtype, where)
    counts = {len(stack) for stack in stacks.values()}
    if len(counts) != 1 or 0 in counts:
        found = ", ".join(f"{len(stack)} of {name!r}" for name, stack in stacks.items())
        raise InputError(
            f"{path} needs as many samples of each input, and at least one; "
            f"it has {found or 'none'}"
        )
    sizes = _sizes(path, model, stacks)
    return [
        Sample(
            f"sample {number} of {path}",
            {name: np.array(stack[number], order="C") for name, stack in stacks.items()},
            is_real=True,
            sizes=sizes,
        )
        for number in range(counts.pop())
    ]


def _sizes(path: Path, model: onnx.ModelProto, stacks: Arrays) -> Sizes:
    """Returns the size of each dimension with a range, on which all the inputs must agree."""
    axes = [
        (name, size, found)
        for name, (shape, _) in input_types(model).items()
        for size, found in zip(shape, stacks[name].shape[1:], strict=True)
        if not is_fixed(size)
    ]
    sizes: Sizes = {}
    for _, size, found in axes:
        sizes |= {d: found for d in size.dimensions - sizes.keys() if size == Size.of(d)}
    for name, size, found in axes:
        if size.given(sizes) != found:
            raise InputError(
                f"{path}: {name!r} has {found} for {size}, where the inputs give "
                f"{sizes_text(sizes)}; make them agree"
            )
    return sizes


def sample_shapes(path: Path, model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """Returns the sizes that the samples give to each input that has dynamic dimensions."""
    arrays = _read_inputs(path, model)
    shapes = {}
    for entry in model.graph.input:
        sizes = arrays[entry.name].shape
        declared = [axis.dim_value for axis in entry.type.tensor_type.shape.dim]
        if not entry.type.tensor_type.HasField("shape"):
            shapes[entry.name] = (1, *sizes[1:])
        elif min(declared, default=1) < 1:
            shapes[entry.name] = _filled(declared, sizes)
    return shapes


def _filled(declared: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    """Returns the declared shape, with its open sizes taken from an array of samples."""
    has_own_axis = len(sizes) > len(declared)  # Else the samples lie along the batch axis.
    found = sizes[1:] if has_own_axis else [1, *sizes[1:], *[1] * len(declared)]
    return tuple(size if size > 0 else given for size, given in zip(declared, found, strict=False))


def _read_inputs(path: Path, model: onnx.ModelProto) -> Arrays:
    arrays = _read_arrays(path)
    names = [entry.name for entry in model.graph.input]
    if arrays.keys() != set(names):
        raise InputError(
            f"{path} holds {_listed(arrays)}, but the model's inputs are {_listed(names)}; {_HOW}"
        )
    return arrays


def _read_arrays(path: Path) -> Arrays:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is truncated, or is not an .npz file; {_HOW}")
            file.seek(0)
            arrays = dict(np.load(file, allow_pickle=False))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the inputs {path}: {error.strerror or error}") from None
    except MemoryError as error:
        raise InputError(f"{path} cannot fit in memory; keep fewer samples ({error})") from None
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds pickled objects, which are never loaded; save arrays of numbers"
            ) from None
        raise InputError(f"{path} is damaged ({error}); {_HOW}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} holds files that are not NumPy arrays; {_HOW}")
    return arrays


def _stacked(array: np.ndarray, shape: tuple[Any, ...], where: str) -> np.ndarray:
    """Returns the array with a first axis that counts its samples."""
    if _fits(array.shape, shape):
        return array[np.newaxis]
    if array.ndim and _fits(array.shape[1:], shape):
        return array
    if array.ndim and _fits((1, *array.shape[1:]), shape):
        return array[:, np.newaxis]  # The samples lie along a batch axis of one.
    axes = [str(size) if is_fixed(size) else f"{size.low}..{size.high}" for size in shape]
    taken = shape if is_fixed(*shape) else f"({', '.join(axes)})"
    sizes = ", ".join(["SAMPLES", *axes])
    raise InputError(
        f"{where} has shape {array.shape}, but the model takes {taken}; "
        f"give that, or ({sizes}) for several samples"
    )


def _fits(sizes: Sequence[int], shape: Sequence[Any]) -> bool:
    pairs = zip(sizes, shape, strict=True)
    return len(sizes) == len(shape) and all(smallest(s) <= n <= largest(s) for n, s in pairs)


def _converted(array: np.ndarray, dtype: np.dtype, where: str) -> np.ndarray:
    """Returns the array in the input's dtype, if that changes no value beyond rounding it."""
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(dtype, copy=False)
        if dtype.kind == "f":
            is_same = np.array_equal(np.isfinite(converted), np.isfinite(array))
        else:
            is_same = np.array_equal(converted, array)
        if is_same:
            return converted
    raise InputError(f"{where} is {array.dtype}, with values that the model's {dtype} cannot hold")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"

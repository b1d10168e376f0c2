"""Reads an ONNX file, fixes its shapes, and folds what is then constant."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, inliner, version_converter
from onnx.shape_inference import InferenceError

from autosched.errors import InputError
from autosched.graph.onnx.forms import STANDARD_DOMAINS
from autosched.graph.onnx.half_floats import HALF_FLOATS, widen_half_floats
from autosched.graph.onnx.walk import all_graphs, all_nodes
from autosched.system.onnx_runtime import write_simplified
from autosched.system.storage import blaming_full_disks

Shapes = Mapping[str, int | Sequence[int]]

MOST_BYTES = 2**31 - 1  # Protocol Buffers' limit.
_OLDEST_OPSET, _NEWEST_OPSET = 7, 28  # ONNX Runtime loads this range.
_OLDEST_IMPORTED_OPSET = 11
_OLDEST_IR_VERSION = 4  # Before it, every weight had to be an input too.
_SUPPORTED_TYPES = {
    TensorProto.FLOAT,
    TensorProto.BOOL,
    *HALF_FLOATS,
    *(getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
}


def load_model(path: Path, shapes: Shapes) -> onnx.ModelProto:
    """Returns the model with its weights loaded and every input's shape fixed."""
    model = read_model(path)
    fix_shapes(path, model.graph, shapes)
    return in_a_known_opset(path, model)


def read_model(path: Path) -> onnx.ModelProto:
    """Returns the model with its weights loaded, and with any dynamic dimensions that it has."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise InputError(f"{path} is truncated, or is not an ONNX model; export or fetch it again")
    _refuse_other_types(path, model.graph)
    if _weight_bytes(model.graph) > MOST_BYTES:
        raise InputError(f"{path}: its weights are over the limit of 2 GiB; split the model")
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path}: cannot load its external weights; "
            f"keep their file whole and beside it ({error})"
        ) from None
    # Old exporters list the weights as inputs too, which would keep them from being packed.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [entry for entry in model.graph.input if entry.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
    widen_half_floats(path, model.graph)
    return model


def in_a_known_opset(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    if opset_of(model) > _NEWEST_OPSET:
        return _in_an_older_opset(path, model)
    return upgraded(path, model, _OLDEST_OPSET)


def opset_of(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    return max(versions, default=_OLDEST_IMPORTED_OPSET)


def _weight_bytes(graph: onnx.GraphProto) -> int:
    """Returns the weights' size by their shapes, so those in another file need not be loaded."""
    tensors = [tensor for inner in all_graphs(graph) for tensor in inner.initializer]
    tensors += [a.t for node in all_nodes(graph) for a in node.attribute if a.HasField("t")]
    # Half floats are widened when they are loaded.
    types = [TensorProto.FLOAT if t.data_type in HALF_FLOATS else t.data_type for t in tensors]
    return sum(
        math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(code).itemsize
        for tensor, code in zip(tensors, types, strict=True)
        if code in helper.get_all_tensor_dtypes()
    )


def upgraded(
    path: Path, model: onnx.ModelProto, opset: int = _OLDEST_IMPORTED_OPSET
) -> onnx.ModelProto:
    """Returns the model in this opset, if its own is older."""
    if opset_of(model) >= opset:
        return model
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError, InferenceError) as error:
        raise InputError(
            f"{path} cannot be brought up from opset {opset_of(model)}; export it with opset "
            f"{_OLDEST_IMPORTED_OPSET} or newer ({' '.join(str(error).split())[-200:]})"
        ) from error


def _in_an_older_opset(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model in the newest opset that ONNX Runtime loads.

    Gemm takes any rank from opset 29 on, so it is spelt out as the products that it stands for.
    """
    try:
        typed = onnx.shape_inference.infer_shapes(model)
        spelt = inliner.inline_selected_functions(
            typed, [("", "Gemm")], inline_schema_functions=True
        )
        return version_converter.convert_version(spelt, _NEWEST_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise InputError(
            f"{path} uses an unsupported operator of a newer opset; export it with opset "
            f"{_NEWEST_OPSET} or older ({' '.join(str(error).split())[-200:]})"
        ) from error


def simplified(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model without its shape arithmetic, and without the transposes that cancel."""
    with tempfile.TemporaryDirectory() as folder, blaming_full_disks():
        try:
            write_simplified(model.SerializeToString(), Path(folder, "model.onnx"))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            cause = " ".join(str(error).split())[:400]
            raise InputError(f"{path}: the model is invalid or unsupported: {cause}") from error
        return onnx.load(Path(folder, "model.onnx"))


def _refuse_other_types(path: Path, graph: onnx.GraphProto) -> None:
    types = {entry.name: entry.type.tensor_type.elem_type for entry in graph.input}
    # Exporters leave float64 scalars about, which fold away. Weights are another matter.
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer if tensor.dims[1:]}
    for name, code in types.items():
        if code not in _SUPPORTED_TYPES:
            kind = TensorProto.DataType.Name(code).lower().replace("double", "float64")
            raise InputError(
                f"{path}: {name!r} has the unsupported dtype {kind}; export the model in float32"
            )


def fix_shapes(path: Path, graph: onnx.GraphProto, shapes: Shapes) -> None:
    sizes = _apply_given_shapes(path, graph, shapes)
    _fix_named_axes(path, graph, sizes)
    # Stored shapes may hold the sizes that the model was exported with.
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")


def _apply_given_shapes(path: Path, graph: onnx.GraphProto, shapes: Shapes) -> dict[str, int]:
    """Fixes the inputs that `shapes` names, and returns the sizes that it gives to named axes."""
    dimensions = {entry.name: entry.type.tensor_type.shape.dim for entry in graph.input}
    named = {axis.dim_param for axes in dimensions.values() for axis in axes} - {""}
    sizes: dict[str, int] = {}
    for name, given in shapes.items():
        values = [given] if isinstance(given, int) else list(given)
        if name in dimensions:
            axes = dimensions[name]
            while len(axes) < len(values) and not any(a.dim_value or a.dim_param for a in axes):
                axes.add()
            fixed = [max(0, axis.dim_value) for axis in axes]
            fits = len(fixed) == len(values) and all(
                size in (0, value) for size, value in zip(fixed, values, strict=True)
            )
            if not fits:
                form = "x".join(str(size or "?") for size in fixed)
                raise InputError(f"{path}: --shape for {name!r} must have the form {form}")
            for axis, size in zip(axes, values, strict=True):
                if axis.dim_param:
                    sizes[axis.dim_param] = size
                axis.dim_value = size
        elif name in named and len(values) == 1:
            sizes[name] = values[0]
        else:
            raise InputError(
                f"{path}: --shape names {name!r}, which needs to be an input with all its sizes "
                f"or a dimension with one; "
                f"this model has {', '.join([*dimensions, *sorted(named)])}"
            )
    return sizes


def _fix_named_axes(path: Path, graph: onnx.GraphProto, sizes: Mapping[str, int]) -> None:
    """Gives each named axis its size, and refuses the model if any axis is still open."""
    open_axes = {}
    for entry in graph.input:
        if not entry.type.tensor_type.HasField("shape"):
            open_axes[f"the shape of {entry.name!r}"] = f"--shape {entry.name}=SIZES"
        axes = entry.type.tensor_type.shape.dim
        for number, axis in enumerate(axes):
            if axis.dim_param in sizes:
                axis.dim_value = sizes[axis.dim_param]
            elif axis.dim_param:
                open_axes[repr(axis.dim_param)] = f"--shape {axis.dim_param}=SIZE"
            elif axis.dim_value < 0 or not axis.HasField("dim_value"):
                form = "x".join(str(a.dim_value) if a.dim_value > 0 else "SIZE" for a in axes)
                open_axes[f"axis {number} of {entry.name!r}"] = f"--shape {entry.name}={form}"
    if open_axes:
        raise InputError(
            f"{path} has dynamic dimensions: {', '.join(open_axes)}. "
            f"Fix them with {' '.join(dict.fromkeys(open_axes.values()))}"
        )

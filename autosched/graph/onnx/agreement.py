"""Makes the operands of a node agree on the sizes that they must share, when those have ranges.

TVM takes two different symbols on trust, and would read past the shorter tensor. Here each such
pair becomes a condition of the run, and the operands are viewed in one of the two sizes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, describe, like
from autosched.graph.onnx.converters.shapes import viewed
from autosched.graph.onnx.size_arithmetic import SizeTensor, as_tensor, fixed_list
from autosched.workloads.ranges import UnknownSizeError, is_fixed, smallest

# These name the axes of an operand. Axes of one name are equal, and None is free.
Labels = Sequence[Hashable]

_ELEMENTWISE = """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LayerNormalization LessOrEqual Max Mean Min Mod Mul Or PRelu Pow RMSNormalization Sub Sum Where
    Xor BiasGelu FastGelu SkipLayerNormalization
""".split()  # noqa: SIM905
_SUMS = ("MatMul", "Gemm", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare")


def agreed(node: Node, sizes: Sequence[Any]) -> Any:
    """Returns one of the sizes, and requires the others to equal it."""
    kept = node.symbols.simplest(sizes)
    for size in sizes:
        message = f"{describe(node.proto)}: the sizes {size} and {kept} must be equal"
        node.symbols.require_equal(size, kept, message)
    return kept


def broadcast_together(
    node: Node, operands: Sequence[Any], wanted: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Returns the operands, and the shape that they and another shape broadcast to."""
    shapes = [*map(node.symbols.shape, operands), wanted]
    labels = [_from_end(len(shape)) for shape in shapes]
    sizes = _common_sizes(node, shapes, labels)
    views = [_in_sizes(node, x, own, sizes) for x, own in zip(operands, labels, strict=False)]
    return views, [sizes.get(label, 1) for label in _from_end(max(map(len, shapes)))]


def with_common_sizes(node: Node, tensors: Sequence[Any], labels: Sequence[Labels]) -> list[Any]:
    """Returns views of the tensors in which axes of one name have one size."""
    try:
        shapes = list(map(node.symbols.shape, tensors))
    except UnknownSizeError:
        return list(tensors)
    sizes = _common_sizes(node, shapes, labels)
    return [_in_sizes(node, x, own, sizes) for x, own in zip(tensors, labels, strict=True)]


def align_operands(node: Node) -> None:
    """Puts in the place of each operand a view that agrees with the others."""
    present = [number for number, x in enumerate(node.inputs) if x is not None]
    rule = _RULES.get(node.proto.op_type)
    if not rule:
        return
    shapes = [node.symbols.shape(node.inputs[number]) for number in present]
    if all(is_fixed(*shape) for shape in shapes):
        return
    labels = rule(node, [len(shape) for shape in shapes])
    sizes = _common_sizes(node, shapes, labels)
    for number, own in zip(present, labels, strict=False):
        node.inputs[number] = _in_sizes(node, node.inputs[number], own, sizes)


def _from_end(rank: int) -> list[Hashable]:
    """Returns the labels of axes that broadcast, which are the only ones that are integers."""
    return list(range(-rank, 0))


def _common_sizes(
    node: Node, shapes: Sequence[Sequence[Any]], labels: Sequence[Labels]
) -> dict[Hashable, Any]:
    found = defaultdict(list)
    for shape, own in zip(shapes, labels, strict=False):
        for size, label in zip(shape, own, strict=True):
            if label is not None and not _is_broadcast(size, label):
                found[label].append(size)
    return {label: agreed(node, sizes) for label, sizes in found.items()}


def _is_broadcast(size: Any, label: Hashable) -> bool:
    return size == 1 and isinstance(label, int)


def _in_sizes(node: Node, x: Any, labels: Labels, sizes: dict[Hashable, Any]) -> Any:
    own = node.symbols.shape(x)
    shape = [
        size if _is_broadcast(size, label) else sizes.get(label, size)
        for size, label in zip(own, labels, strict=True)
    ]
    return x if shape == own else node.emit(viewed(x, node.symbols.expressions(shape)))


def _elementwise(_: Node, ranks: list[int]) -> list[Labels]:
    return [_from_end(rank) for rank in ranks]


def _concat(node: Node, ranks: list[int]) -> list[Labels]:
    axis = node.attributes["axis"] % ranks[0]
    return [[None if n == axis else str(n) for n in range(rank)] for rank in ranks]


def _matmul(_: Node, ranks: list[int]) -> list[Labels]:
    left, right = ranks[:2]
    return [
        [*_from_end(left - 2), None, "depth"][-left:],
        [*_from_end(right - 2), "depth", None][:right],
    ]


def _gemm(node: Node, ranks: list[int]) -> list[Labels]:
    left: Labels = ["depth", -2] if node.attributes.get("transA") else [-2, "depth"]
    right: Labels = [-1, "depth"] if node.attributes.get("transB") else ["depth", -1]
    return [left, right, *map(_from_end, ranks[2:])]


def _einsum(node: Node, ranks: list[int]) -> list[Labels]:
    terms = node.text("equation", "").replace(" ", "").partition("->")[0].split(",")
    labels: list[Labels] = []
    for term, rank in zip(terms, ranks, strict=True):
        before, _, after = term.partition("...")
        others = _from_end(rank - len(before) - len(after))
        # A letter broadcasts too, so it is an integer.
        labels.append([*map(ord, before), *others, *map(ord, after)])
    return labels


def _by_channel(_: Node, ranks: list[int]) -> list[Labels]:
    image = [None, "channels", *[None] * (ranks[0] - 2)]
    return [image, *[["channels"]] * len(ranks[1:])]


def _convolution(node: Node, ranks: list[int]) -> list[Labels]:
    image, weights = map(node.symbols.shape, node.inputs[:2])
    groups = node.attributes.get("group", 1)
    channels = weights[1] * groups if node.proto.op_type == "Conv" else weights[0]
    agreed(node, [image[1], channels])
    return []


def _along_axis(node: Node, ranks: list[int]) -> list[Labels]:
    data, indices = map(node.symbols.shape, node.inputs[:2])
    axis = node.attributes.get("axis", 0) % len(data)
    for number, (size, count) in enumerate(zip(data, indices, strict=True)):
        if number != axis:
            node.require_at_least(size, count, f"{count} indices are more than its {size} values")
    same = list(map(str, range(len(data))))
    return [[None] * len(data), same, same]


def _gather_nd(node: Node, ranks: list[int]) -> list[Labels]:
    batch = node.attributes.get("batch_dims", 0)
    return [[str(n) if n < batch else None for n in range(rank)] for rank in ranks]


def _scatter_nd(node: Node, ranks: list[int]) -> list[Labels]:
    depth = node.symbols.shape(node.inputs[1])[-1]
    places = [f"place {n}" for n in range(ranks[1] - 1)]
    rest = [f"rest {n}" for n in range(ranks[0] - depth)]
    return [[*[None] * depth, *rest], [*places, None], [*places, *rest]]


def _attention(node: Node, ranks: list[int]) -> list[Labels]:
    """Leaves out the mask, which its converter fits to the scores."""
    if node.proto.domain == "com.microsoft":
        return []

    def axes(length: str | None) -> Labels:
        return ["batch", length, None] if ranks[0] == 3 else ["batch", None, length, None]

    mask = [] if node.inputs[3] is None else [None] * node.inputs[3].ty.ndim
    past = ["batch", None, "past", None]
    return _of_present(node, [axes(None), axes("keys"), axes("keys"), mask, past, past, ["batch"]])


def _recurrent(node: Node, _: list[int]) -> list[Labels]:
    state, weights = [None, "batch", None], [None, None, "inputs"]
    x, matrix = [None, "batch", "inputs"], [None, None]
    return _of_present(node, [x, weights, [None] * 3, matrix, ["batch"], state, state, matrix])


def _rotary(node: Node, ranks: list[int]) -> list[Labels]:
    batch, length = -2, -1  # They broadcast.
    x = [batch, length, None] if ranks[0] == 3 else [batch, None, length, None]
    table = [batch, length, None] if node.inputs[3] is None else ["positions", None]
    return _of_present(node, [x, table, table, [batch, length]])


def _reverse_sequence(node: Node, ranks: list[int]) -> list[Labels]:
    axis = node.attributes.get("batch_axis", 1)
    return [["batch" if n == axis else None for n in range(ranks[0])], ["batch"]]


def _tensor_scatter(node: Node, ranks: list[int]) -> list[Labels]:
    axis = node.attributes.get("axis", -2) % ranks[0]
    cache, update = (node.symbols.shape(x)[axis] for x in node.inputs[:2])
    node.require_at_least(cache, update, "its update is longer than its cache")
    axes = [None if n == axis else str(n) for n in range(ranks[0])]
    return [axes, axes, ["0"]]


def _of_present(node: Node, labels: Sequence[Labels]) -> list[Labels]:
    return [own for x, own in zip(node.inputs, labels, strict=False) if x is not None]


_RULES: dict[str, Callable[[Node, list[int]], list[Labels]]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization"], _by_channel),
    **dict.fromkeys(["Conv", "ConvTranspose"], _convolution),
    **dict.fromkeys(["GatherElements", "ScatterElements"], _along_axis),
    **dict.fromkeys(["MatMul", "MatMulInteger"], _matmul),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    "Attention": _attention,
    "Concat": _concat,
    "Einsum": _einsum,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "ReverseSequence": _reverse_sequence,
    "RotaryEmbedding": _rotary,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
}


def with_empty_sums(node: Node, result: Any) -> Any:
    """Deals with a reduction that may have no terms, whose result TVM would leave unwritten."""
    terms = _terms(node)
    if smallest(terms) > 0:
        return result
    has_bias = node.proto.op_type == "Gemm" and node.inputs[2] is not None
    if node.proto.op_type not in _SUMS or has_bias:
        node.require_at_least(terms, 1, f"it has nothing to reduce, since {terms} is 0")
        return result
    result = node.emit(result)
    count = as_tensor(node, SizeTensor(np.array(terms, object), "int64"))
    return op.where(op.greater(count, like(0, count)), result, like(0, result))


def _terms(node: Node) -> Any:
    """Returns how many terms the node combines into one value, or 1 if that is fixed."""
    name = node.proto.op_type
    if name in ("MatMul", "MatMulInteger", "Gemm"):
        axes: Any = [0 if node.attributes.get("transA") else -1]
    elif name.startswith("Reduce"):
        axes = fixed_list(node, 1, "axes")
        if not axes:
            is_idle = node.attributes.get("noop_with_empty_axes")
            axes = [] if is_idle else range(node.inputs[0].ty.ndim)
    elif name.startswith("Global"):
        axes = range(2, node.inputs[0].ty.ndim)
    elif name in ("ArgMax", "ArgMin"):
        axes = [node.attributes.get("axis", 0)]
    elif name == "Einsum":
        terms = math.prod(size for x in node.inputs for size in node.symbols.shape(x))
        return 1 if is_fixed(terms) else terms
    else:
        return 1
    shape = node.symbols.shape(node.inputs[0])
    terms = math.prod(shape[axis] for axis in axes)
    return 1 if is_fixed(terms) else terms

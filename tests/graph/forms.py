"""Lists forms of ONNX operators that ONNX's own cases leave out, each as a small model."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np
import onnx
from onnx import helper, numpy_helper

INF, NAN = np.inf, np.nan
MICROSOFT = "com.microsoft"
_rng = np.random.default_rng(0)


@dataclass
class Fed:
    """Marks an input that the model gets at run time. A plain array is a constant."""

    values: np.ndarray


def floats(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def fed(*shape):
    return Fed(floats(*shape))


def f32(values):
    return np.array(values, np.float32)


def given(values, dtype=None):
    return Fed(np.array(values, dtype))


@dataclass
class Form:
    operator: str
    operands: tuple
    attributes: dict = field(default_factory=dict)
    opset: int = 21
    outputs: int = 1

    def __str__(self):
        words = [f"{name}={value}" for name, value in self.attributes.items() if name != "body"]
        return " ".join([f"{self.operator}-{self.opset}", *words])

    def nodes_and_operands(self, name, results, prefix="x"):
        """Returns the nodes and their operands. An earlier node computes one that is a form."""
        names = ["" if x is None else f"{prefix}{n}" for n, x in enumerate(self.operands)]
        nodes, operands = [], {}
        for tensor, operand in zip(names, self.operands, strict=True):
            if isinstance(operand, Form):
                earlier, theirs = operand.nodes_and_operands(tensor, [tensor], f"{tensor}_")
                nodes += earlier
                operands |= theirs
            elif tensor:
                operands[tensor] = operand
        domain, _, operator = self.operator.rpartition(".")
        node = helper.make_node(operator, names, results, name, domain=domain, **self.attributes)
        return [*nodes, node], operands

    def model_and_inputs(self):
        results = [f"y{number}" for number in range(self.outputs)]
        nodes, operands = self.nodes_and_operands("it", results)
        inputs = {n: x.values for n, x in operands.items() if isinstance(x, Fed)}
        constants = [
            numpy_helper.from_array(np.array(x), n) for n, x in operands.items() if n not in inputs
        ]
        entries = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        graph = helper.make_graph(nodes, "form", entries, outputs, constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets), inputs


def form(operator, *operands, opset=21, outputs=1, **attributes):
    return Form(operator, operands, attributes, opset, outputs)


def _resizes():
    image, transformation = fed(1, 2, 5, 7), "coordinate_transformation_mode"
    ways = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners")
    for mode, way in product(("nearest", "linear", "cubic"), (*ways, "asymmetric")):
        yield form("Resize", image, None, f32([1, 1, 1.5, 0.6]), mode=mode, **{transformation: way})
    for rounding in ("floor", "ceil", "round_prefer_ceil", "round_prefer_floor"):
        yield form("Resize", image, None, None, [1, 2, 15, 4], nearest_mode=rounding)
    for mode in ("linear", "cubic"):
        yield form("Resize", fed(1, 3, 16, 16), None, None, [1, 3, 5, 20], mode=mode, antialias=1)
    yield form("Resize", fed(1, 5, 7, 4), None, f32([1, 2, 2, 1]), mode="linear")
    yield form("Resize", fed(2, 3, 7), None, f32([1, 1, 2.5]), mode="linear")
    yield form("Resize", fed(1, 1, 3, 4, 5), None, None, [1, 1, 5, 3, 8], mode="linear")
    yield form("Resize", fed(4, 5), None, None, [1, 9], **{transformation: "pytorch_half_pixel"})
    yield form("Resize", given([[[[1, 2, 3]]]], np.uint8), None, f32([1, 1, 2, 3]))
    yield form("Resize", image, f32([]), f32([]), [1, 2, 9, 9], mode="linear", opset=11)
    for mode, scales in product(("nearest", "linear"), ([1, 1, 3, 1.7], [1, 1, 0.7, 0.45])):
        yield form("Resize", image, f32(scales), mode=mode, opset=10)
    for mode in ("nearest", "linear"):
        yield form("Upsample", image, f32([1, 1, 3, 1.5]), mode=mode, opset=9)
        yield form("Upsample", image, scales=[1.0, 1.0, 2.0, 3.0], mode=mode, opset=7)


def _windows():
    image, weights, bias = fed(1, 4, 5, 6), floats(4, 3, 3, 4), floats(3)
    for attributes in (
        {"output_shape": [10, 11]},
        {"output_shape": [12, 15]},
        {"output_shape": [10, 11], "auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "SAME_UPPER", "dilations": [2, 1]},
        {"auto_pad": "VALID", "output_padding": [1, 0]},
        {"pads": [0, 4, 3, 1], "output_padding": [1, 1]},
    ):
        yield form("ConvTranspose", image, weights, bias, strides=[2, 2], **attributes)
    yield form("ConvTranspose", image, weights, group=2, strides=[1, 3], dilations=[2, 2])
    yield form("ConvTranspose", image, floats(4, 2, 1, 1), strides=[2, 2], auto_pad="SAME_UPPER")
    yield form("ConvTranspose", fed(2, 4, 5), floats(4, 2, 3), group=2, strides=[2], pads=[1, 0])
    yield form("ConvTranspose", fed(1, 2, 5), floats(2, 2, 3), dilations=[2], output_shape=[8])
    yield form("ConvTranspose", fed(1, 2, 2, 3, 3), floats(2, 1, 2, 2, 3), group=2, strides=[2] * 3)
    yield form("Conv", fed(1, 4, 4, 5, 5), floats(2, 2, 2, 3, 2), group=2, pads=[1, 0, 2, 0, 1, 0])
    yield form("Conv", fed(1, 2, 9), floats(2, 2, 4), strides=[2], auto_pad="SAME_LOWER")
    pools = [("MaxPool", {}), ("LpPool", {"p": 3}), ("AveragePool", {})]
    pools.append(("AveragePool", {"count_include_pad": 1}))
    for (operator, extra), channels in product(pools, (1, 4)):
        for window in (
            {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1], "ceil_mode": 1},
            {"kernel_shape": [2, 2], "strides": [3, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1},
            {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 2, 1, 0]},
            {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
        ):
            yield form(operator, fed(1, channels, 5, 7), **window, **extra)
    for operator, extra in pools:
        yield form(operator, fed(1, 2, 8), kernel_shape=[3], strides=[2], ceil_mode=1, **extra)
    yield form("GlobalLpPool", fed(1, 2, 3, 4), p=3)
    yield form("LRN", fed(1, 7, 3, 3), size=3, alpha=0.3, beta=0.6, bias=2.0)
    unpooled = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    yield form("MaxUnpool", fed(1, 1, 2, 2), given([[[[0, 4], [7, 14]]]]), **unpooled)
    for mode in ("constant", "edge", "reflect", "wrap"):
        yield form("Pad", fed(2, 4, 5), [0, 2, -1, 1, -1, 3], mode=mode)
    yield form("Pad", fed(2), [-3, 2])
    yield form("Pad", given([[1, 2]]), [1, 0, 0, 2], np.int64(2**40))
    yield form("Pad", fed(3, 4), pads=[1, 0, 0, 2], value=1.5, opset=7)
    regions = given([[1, 2, 9, 11], [0, 3, 5, 6]], np.float32)
    scaled = {"spatial_scale": 0.5, "output_height": 2, "output_width": 3}
    yield form("RoiAlign", fed(2, 2, 8, 8), regions, given([1, 0]), **scaled)
    regions = given([[0, 1, 2, 9, 11], [1, 0, 3, 5, 6]], np.float32)
    yield form("MaxRoiPool", fed(2, 2, 8, 8), regions, pooled_shape=[2, 2], spatial_scale=0.5)
    boxes = Fed(np.cumsum(np.abs(floats(2, 30, 2, 2)), axis=2).reshape(2, 30, 4))
    for limits in ([], [[2**62]], [[4], f32([0.3])], [[9], f32([0.1]), f32([0.5])]):
        yield form("NonMaxSuppression", boxes, fed(2, 3, 30), *limits)
    yield form("NonMaxSuppression", boxes, fed(2, 1, 30), [30], f32([0.4]), center_point_box=1)
    touching = given([[[0, 0, 1, 1], [0, 0, 1, 2], [5, 5, 6, 6]]], np.float32)
    yield form("NonMaxSuppression", touching, given([[[3, 2, 1]]], "f"), [3], f32([0.5]), f32([1]))
    for mode, padding in product(("linear", "nearest", "cubic"), ("border", "reflection")):
        yield form("GridSample", image, fed(1, 3, 4, 2), mode=mode, padding_mode=padding)
    far = Fed(5 * floats(1, 6, 6, 2))
    for mode, corners in product(("linear", "nearest", "cubic"), (0, 1)):
        reflection = {"padding_mode": "reflection", "align_corners": corners}
        yield form("GridSample", image, far, mode=mode, **reflection)
    yield form("GridSample", fed(1, 2, 1, 2), far, mode="cubic", padding_mode="reflection")


def _indices():
    yield form("Gather", fed(3, 4), given([[-1, 0], [3, -4]], np.int32), axis=-1)
    yield form("Gather", fed(3, 4), given(-2))
    yield form("Gather", given([True, False]), [1, -2])
    yield form("GatherElements", fed(3, 4), given([[-1, 0], [3, 1]]), axis=1)
    yield form("GatherND", fed(2, 3, 4, 2), given([[[-1, 3]], [[0, -4]]]), batch_dims=1)
    yield form("GatherND", fed(2, 3), [[1], [-2]])
    for reduction in ("none", "add", "mul", "max", "min"):
        places = given([[-1, 0], [2, 1]])
        yield form("ScatterElements", fed(3, 4), places, fed(2, 2), axis=1, reduction=reduction)
    yield form("ScatterND", fed(3, 4, 2), given([[-1, 1], [0, -2]]), fed(2, 2))
    yield form("Scatter", fed(3, 4), given([[1, 0], [2, 2]]), fed(2, 2), opset=9)
    yield form("OneHot", given([[0, -1], [7, -9]]), [4], f32([-1, 2]), axis=1)
    yield form("OneHot", given([1, 2]), np.int64(3), given([5, 2**40]))
    yield form("Compress", fed(2, 3), given([True, False, True, True]), axis=1)
    yield form("TopK", given([[1, 3, 3, 0, 3]], np.float32), [2], outputs=2)
    yield form("TopK", fed(4, 3), k=2, axis=0, outputs=2, opset=9)
    yield form("Slice", fed(4, 6), starts=[1], ends=[-1], axes=[1], opset=9)
    yield form("Slice", fed(4, 6), [-1, 9], [-(2**63), -9], [0, 1], [-2, -1])
    yield form("Slice", fed(4, 6), given([-9]), given([2**63 - 1]), [1], given([4]))
    yield form("Split", fed(7, 2), outputs=3, num_outputs=3)
    yield form("Split", fed(2, 7), outputs=2, split=[5, 2], axis=-1, opset=11)
    yield form("SplitToSequence", fed(10, 2), np.int64(6))
    yield form("Slice", fed(4, 6), [9], [9], [1])
    yield form("Concat", fed(2, 0), fed(2, 3), floats(2, 0), axis=1)
    yield form("Expand", fed(2, 1, 3), given([4, 1]))
    yield form("Reshape", fed(2, 3, 4), given([0, -1]))
    yield form("Squeeze", fed(1, 1, 3, 1, 2), given([-2, 0, 1]))
    yield form("Unsqueeze", fed(3, 2), given([-1, 0, 2]))
    yield form("Unsqueeze", given(1.5, np.float32), given([0]))
    yield form("Trilu", fed(2, 3, 4), np.int64(-1), upper=0)
    yield form("CumSum", fed(3, 4), np.int64(-1), exclusive=1, reverse=1)
    yield form("Einsum", fed(2, 3), fed(4, 3), equation="cb,ab")
    yield form("Einsum", fed(2, 1, 3), fed(1, 5, 3), equation="...i, ...i -> ...")


def _numbers():
    special = given([[-INF, INF, NAN, 0], [-INF] * 4, [NAN, 1, 2, 2], [-3, -0.5, 0.5, 90]], "f")
    finite = given([[-100, -2.5, -0.5, 0], [0.5, 1.5, 20, 100]], np.float32)
    for operator, last in product(("ArgMax", "ArgMin"), (0, 1)):
        yield form(operator, special, axis=1, keepdims=0, select_last_index=last)
    yield form("ArgMax", given([[0, 0], [0, 3]], np.uint8), axis=-1)
    yield form("Hardmax", given([[-INF, -INF], [1, 1]], np.float32))
    yield form("Hardmax", fed(2, 3, 2), axis=1, opset=9)
    yield form("Softmax", fed(2, 3, 2), axis=1, opset=9)
    yield form("ReduceLogSumExp", given([[-INF, -INF], [-INF, 300]], np.float32), [1])
    for operator in ("ReduceMax", "ReduceMin"):
        yield form(operator, given([[-INF, -INF], [INF, INF]], np.float32), [1])
    for name in ("Mean", "L2", "Prod", "Max"):
        yield form(f"Reduce{name}", given([[-7, 2, 1], [5, 9, 3]], np.int32), [-1], keepdims=0)
    for sides in product((0, 1), repeat=2):
        yield form("IsInf", special, detect_negative=sides[0], detect_positive=sides[1])
    for operator in ("ThresholdedRelu", "Sign", "Shrink", "HardSigmoid", "Relu", "Elu"):
        yield form(operator, special)
    for operator in ("Round", "Mish", "Softplus", "Selu", "LogSoftmax", "Softsign", "Asinh"):
        yield form(operator, finite)
    for operator in ("Acos", "Acosh", "Asin", "Atan", "Atanh", "Cosh", "Sinh", "Tan"):
        yield form(operator, given([-89, -1, -0.99, -1e-6, 0.45, 0.7, 1.001, 30], np.float32))
    for dtype in ("INT32", "INT8", "BOOL"):
        yield form("Cast", finite, to=getattr(onnx.TensorProto, dtype))
    yield form("Cast", given([2, 256, -1]), to=onnx.TensorProto.BOOL)
    yield form("Equal", given([True, False, True]), given([[True], [False]]))
    yield form("Sign", given([0, 200], np.uint8))
    yield form("Clip", finite, min=-1.0, opset=7)
    yield form("Clip", given([-5, 0, 9]), np.int64(-1), np.int64(3))
    yield form("PRelu", fed(2, 3, 3), floats(3, 1))
    yield form("PRelu", fed(2, 3, 3), floats(1))
    yield form("Pow", given([-3, 2**31 + 1]), np.int64(2))
    yield form("Pow", given([-3, 2, 10]), given([3, 40, 0]))
    yield form("Pow", finite, np.int64(5))
    for operator, extra in (("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})):
        yield form(operator, given([-7, 7, -7, 5]), given([2, -2, -2, -1]), **extra)
        yield form(operator, given([-7, 7, -8]), np.int64(2), **extra)
    yield form("Mod", finite, f32(-0.7), fmod=1)
    yield form("Dropout", fed(2, 3), ratio=0.3, outputs=1, opset=10)
    yield form("Dropout", fed(2, 3), f32(0.5), given(False), outputs=2)
    yield form("Gemm", fed(3, 2), floats(4, 3), floats(2, 1), transA=1, transB=1, beta=0.0)
    yield form("DynamicQuantizeLinear", given([0, 0, 0], np.float32), outputs=3)
    yield form("QuantizeLinear", given([0.5, 1.5, 2.5, -2.5, 900], "f"), f32(1), np.int8(1))
    yield form("DequantizeLinear", given([[0, 255], [3, 9]], "B"), f32([2, 3]), np.uint8([200, 1]))


def _norms():
    x = fed(2, 4, 3)
    yield form("LayerNormalization", x, floats(3), axis=1)
    yield form("LayerNormalization", x, floats(1, 4, 3), floats(1, 4, 3), axis=-2)
    yield form("LayerNormalization", x, floats(3), outputs=3, epsilon=0.1)
    yield form("RMSNormalization", x, floats(3), axis=1, opset=23)
    yield form("GroupNormalization", x, floats(4), floats(4), num_groups=2)
    yield form("InstanceNormalization", x, floats(4), floats(4), epsilon=0.1)
    yield form("MeanVarianceNormalization", x, axes=[0, 2])
    yield form("BatchNormalization", x, *floats(3, 4), f32([1, 2, 3, 4]), spatial=1, opset=7)


def _reductions():
    positive = Fed(np.abs(floats(2, 3, 4)) + 0.5)
    for name in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    ):
        yield form(f"Reduce{name}", positive, axes=[0, -1], opset=11)
        yield form(f"Reduce{name}", positive, [1], noop_with_empty_axes=1)
        yield form(f"Reduce{name}", fed(2, 3), noop_with_empty_axes=1)


def _sequences():
    three = form("SequenceConstruct", fed(2, 3), fed(2, 3), fed(2, 3))
    for axis, new_axis in product((0, -1), (0, 1)):
        yield form("ConcatFromSequence", three, axis=axis, new_axis=new_axis)
    yield form("Add", form("SequenceLength", three), given([1]))
    empty = form("SequenceEmpty", dtype=onnx.TensorProto.INT64)
    yield form("ConcatFromSequence", form("SequenceInsert", empty, given([7, 8])), axis=0)
    for position in (np.int64(1), np.int64(-1), np.int64(-3)):
        yield form("SequenceAt", three, position)
    for position in ([], [np.int64(0)], [np.int64(-2)]):
        yield form("ConcatFromSequence", form("SequenceErase", three, *position), axis=0)
        inserted = form("SequenceInsert", three, fed(1, 3), *position)
        yield form("ConcatFromSequence", inserted, axis=0)


def _rare_attributes():
    yield form("BatchNormalization", fed(2, 2, 3), *floats(3, 2), f32([1, 2]), momentum=0.5)
    yield form("Add", fed(2), form("Constant", value_floats=[1.5, -2.0]))
    yield form("Squeeze", fed(1, 3, 1, 1), axes=[0, -1], opset=11)
    yield form("QuantizeLinear", given([-900, 3, 900], "f"), f32(2), np.int8(1), saturate=0)
    as_floats = {"output_dtype": onnx.TensorProto.FLOAT, "opset": 23}
    yield form("DequantizeLinear", given([-9, 100], np.int8), f32(0.5), **as_floats)


def _microsoft():
    x, hidden = fed(2, 3, 4), floats(4)
    yield form(f"{MICROSOFT}.Gelu", x)
    yield form(f"{MICROSOFT}.BiasGelu", x, hidden)
    yield form(f"{MICROSOFT}.FastGelu", x, hidden)
    yield form(f"{MICROSOFT}.SkipLayerNormalization", x, fed(2, 3, 4), *floats(3, 4), epsilon=0.1)
    yield form(f"{MICROSOFT}.MatMulInteger16", given([[300, -2]], "h"), np.int16([[400], [7]]))
    yield form(f"{MICROSOFT}.QuantizeLinear", x, f32([0.1, 0.2]), np.uint8([9, 99]), axis=0)
    yield form(f"{MICROSOFT}.DequantizeLinear", given([[1], [9]], "b"), f32([1, 2]), axis=0)
    mask, attention = given([[1, 1, 0], [1, 0, 0]], np.int32), f"{MICROSOFT}.Attention"
    masking = {"num_heads": 2, "mask_filter_value": -9.0}
    yield form(attention, x, floats(4, 12), floats(12), num_heads=2)
    yield form(attention, x, floats(4, 12), floats(12), mask, None, fed(2, 2, 3, 3), **masking)
    yield form(attention, x, floats(4, 14), floats(14), num_heads=2, qkv_hidden_sizes=[4, 4, 6])
    tables = floats(5, 4), floats(6, 4), floats(2, 4)
    embedded = given([[4, 0, 2], [1, 1, 3]], np.int32), mask, *tables, hidden, floats(4), mask
    embed = f"{MICROSOFT}.EmbedLayerNormalization"
    yield form(embed, *embedded, epsilon=0.1, mask_index_type=1, outputs=2)


def recurrent(operator, steps, *more, ways=1, **attributes):
    """Returns a layer of 3 units, over a batch of 2, with every output."""
    rows = 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    weights = floats(ways, rows, 4) / 2, floats(ways, rows, 3) / 2, floats(ways, 2 * rows)
    if ways == 2:
        attributes["direction"] = "bidirectional"
    outputs = 3 if operator == "LSTM" else 2
    x = fed(steps, 2, 4)
    return form(operator, x, *weights, *more, hidden_size=3, outputs=outputs, **attributes)


def _recurrent_layers():
    states = fed(2, 2, 3), fed(2, 2, 3)
    yield recurrent("LSTM", 37, given([37, 20], "i"), *states, floats(2, 9), ways=2, clip=1.5)
    yield recurrent("LSTM", 2, given([0, 1], "i"), fed(1, 2, 3), input_forget=1)
    yield recurrent("GRU", 33, direction="reverse", linear_before_reset=1)
    yield recurrent("GRU", 17, np.int32([3, 17]), fed(1, 2, 3), clip=0.7)
    yield recurrent("RNN", 20, given([5, 20], "i"), ways=2, clip=1.0)
    for operator, names, alphas, betas in (
        ("LSTM", ["HardSigmoid", "Elu", "ScaledTanh"], [0.3, 0.8, 1.2], [0.4, 0.7]),
        ("LSTM", ["Softsign", "ThresholdedRelu", "Relu"], [0.2], [0.0]),
        ("GRU", ["Softplus", "LeakyRelu"], [0.1], [0.0]),
        ("RNN", ["Affine"], [0.5], [-1.0]),
    ):
        settings = {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
        yield recurrent(operator, 2, **settings)
    yield form("GRU", fed(18, 1, 2), fed(1, 6, 2), fed(1, 6, 2), hidden_size=2)


def _scans():
    body = onnx.parser.parse_graph("""
        body (float[2] x, float[2] a, float b) => (float[2] next, float[2] row, float total) {
            scaled = Mul(x, b)
            next = Add(scaled, a)
            row = Neg(next)
            total = ReduceSum<keepdims = 0>(next)
        }""")
    inputs = {"num_scan_inputs": 2, "scan_input_axes": [-1, 0], "scan_input_directions": [1, 0]}
    outputs = {"scan_output_axes": [1, 0], "scan_output_directions": [0, 1]}
    yield form("Scan", fed(2), fed(2, 5), fed(5), body=body, outputs=3, **inputs, **outputs)


def _attention():
    queries, keys, values = fed(2, 4, 3, 8), fed(2, 2, 5, 8), fed(2, 2, 5, 6)
    operands = queries, keys, values
    hides_a_row = [[True, False, True, True, False], [False] * 5, [True] * 5]
    yield form("Attention", *operands, given(hides_a_row), is_causal=1, opset=23)
    yield form("Attention", *operands, None, None, None, given([5, 2]), is_causal=1, opset=24)
    yield form(
        "TensorScatter",
        fed(2, 4, 5, 3),
        fed(2, 2, 5, 3),
        given([3, 6]),
        axis=1,
        mode="circular",
        opset=24,
    )
    tables = floats(9, 2), floats(9, 2), given([[0, 8, 3], [1, 1, 2]])
    yield form("RotaryEmbedding", queries, *tables, rotary_embedding_dim=4, interleaved=1, opset=23)


def _patches():
    spacing = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    yield form("Col2Im", fed(2, 12, 12), [5, 5], [2, 2], **spacing)
    offsets = Fed(2 * floats(2, 16, 3, 4))
    operands = fed(2, 4, 5, 5), floats(6, 2, 2, 2), offsets, floats(6), fed(2, 8, 3, 4)
    yield form("DeformConv", *operands, group=2, offset_group=2, **spacing)
    ties = Fed(floats(2, 2, 5, 6).round())
    for order in (0, 1):
        window = {"kernel_shape": [3, 2], "ceil_mode": 1, "storage_order": order}
        yield form("MaxPool", ties, outputs=2, **window, **spacing)
    codes = given(np.arange(100).reshape(1, 4, 5, 5), "B"), _rng.integers(0, 255, (2, 2, 2, 2), "B")
    yield form("ConvInteger", *codes, np.uint8(9), np.uint8(200), group=2, **spacing)
    yield form("ConvInteger", *codes, group=2, auto_pad="SAME_UPPER", kernel_shape=[2, 2])


def _signals():
    yield form("DFT", fed(2, 5, 3, 2), np.int64(8), np.int64(1), inverse=1)
    yield form("DFT", fed(2, 3, 7, 1), np.int64(4), axis=2, onesided=1, opset=17)
    yield form("STFT", fed(2, 30, 1), np.int64(4), floats(8))
    yield form("STFT", fed(1, 20, 2), np.int64(3), None, np.int64(5), onesided=0)
    for name in ("Blackman", "Hamming", "Hann"):
        yield form(f"{name}Window", given(7), periodic=0, output_datatype=onnx.TensorProto.DOUBLE)
    yield form("LpNormalization", given([[0, 0], [3, -4]], "f"), p=2)
    yield form("CumProd", fed(3, 4), np.int64(-2), exclusive=1, reverse=1, opset=26)


FORMS = [*_resizes(), *_windows(), *_indices(), *_numbers(), *_norms(), *_microsoft()]
FORMS += [*_reductions(), *_sequences(), *_rare_attributes()]
FORMS += [*_recurrent_layers(), *_scans(), *_attention(), *_patches(), *_signals()]

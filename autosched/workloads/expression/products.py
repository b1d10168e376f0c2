"""Spells a batched product or a depthwise convolution as an expression, for TVM's sketches."""

from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import SUM
from autosched.workloads.expression.terms import GUARD, Index, Load, Stage, Term, call
from autosched.workloads.expression.text import parse_stages
from autosched.workloads.expression.workload import Expression
from autosched.workloads.formula import evaluate
from autosched.workloads.matmul import BatchMatmul
from autosched.workloads.tensor import FLOAT32, Tensor

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "abs": "fabs"}


def as_expression(product: BatchMatmul | Conv2d) -> Expression:
    """Returns an expression whose inputs are the product's operands, in their order."""
    names = {name: f"x{number}" for number, name in enumerate(product.operands)}
    tensors = {names[name]: tensor for name, tensor in product.operands.items()}
    data, weights = names["data"], names["weights"]
    sums = "t1" if product.epilogue.post_ops else "y0"
    tensors |= dict.fromkeys([sums, "y0"], product.output)
    if isinstance(product, BatchMatmul):
        text = f"{sums}=sum({data}[i0,i1,k0]*{weights}[i0,k0,i2],k0={product.depth})"
    elif any(product.padding):
        tensors["t0"] = Tensor((product.batch, product.channels, *product.padded_image), FLOAT32)
        text = f"t0={_padded(product, data)};{sums}={_windows(product, 't0', weights)}"
    else:
        text = f"{sums}={_windows(product, data, weights)}"
    stages = parse_stages(text, tensors)
    if product.epilogue.post_ops:
        stages += (_epilogue(product, names | {SUM: sums}),)
    return Expression(tensors, stages)


def _padded(conv: Conv2d, data: str) -> str:
    top, left, _, _ = conv.padding
    height, width = conv.image
    rows = f"logical_and({top}<=i2,i2<{top + height})"
    columns = f"logical_and({left}<=i3,i3<{left + width})"
    return f"{GUARD}(logical_and({rows},{columns}),{data}[i0,i1,i2-{top},i3-{left}],0.0)"


def _windows(conv: Conv2d, data: str, weights: str) -> str:
    row = f"i2*{conv.stride[0]}+k0*{conv.dilation[0]}"
    column = f"i3*{conv.stride[1]}+k1*{conv.dilation[1]}"
    height, width = conv.kernel
    return f"sum({data}[i0,i1,{row},{column}]*{weights}[i1,0,k0,k1],k0={height},k1={width})"


def _epilogue(product: BatchMatmul | Conv2d, names: dict[str, str]) -> Stage:
    shape = product.output_shape
    indices = tuple(Index(f"i{number}") for number in range(len(shape)))

    def leaf(value: str | float) -> Term:
        if isinstance(value, float):
            return value
        return Load(names[value], indices[1:2] if value == "bias" else indices)

    def step(function: str, *operands: Term) -> Term:
        return call(_OPERATORS.get(function, function), *operands)

    return Stage(("y0",), shape, (evaluate(product.epilogue.formula, leaf, step),))

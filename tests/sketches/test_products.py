"""A function that is really a convolution or a product goes to the templates, and no other does."""

import numpy as np
import pytest
import tvm
from tvm import relax, te, topi

from autosched.graph.isolation import module_of
from autosched.graph.programs import read_program
from autosched.graph.raising import as_operators
from autosched.measure.reference import ReferenceData
from autosched.sketches.reader import read_function
from tests.support import MACHINE


def made(operator, *shapes):
    inputs = [te.placeholder(shape, name=f"x{n}") for n, shape in enumerate(shapes)]
    return te.create_prim_func([*inputs, operator(*inputs)])


def guarded(limit):
    def convolve(x, w):
        c, k = te.reduce_axis((0, 3), "c"), te.reduce_axis((0, 3), "k")

        def at(f, i):
            read = te.if_then_else(te.all(i + k >= 1, i + k <= limit), x[c, i + k - 1], 0.0)
            return te.sum(read * w[f, c, k], [c, k])

        return te.compute((4, 9), at)

    return convolve


PRODUCTS = {
    "dense": ("matmul", lambda a, b, c: topi.nn.relu(topi.nn.dense(a, b, c)), (5, 6), (7, 6), (7,)),
    "batched": ("matmul", topi.nn.batch_matmul, (3, 5, 6), (3, 7, 6)),
    "nchw": ("conv2d", lambda x, w: topi.nn.conv2d_nchw(x, w, 2, 1, 1), (2, 3, 8, 9), (4, 3, 3, 2)),
    "nhwc": ("conv2d", lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 0, 2), (1, 8, 9, 3), (3, 2, 3, 4)),
    "grouped": (
        "conv2d",
        lambda x, w: topi.nn.group_conv2d_nchw(x, w, 1, 1, 1, 2),
        (1, 4, 5, 5),
        (6, 2, 3, 3),
    ),
    "guarded": ("conv2d", guarded(9), (3, 9), (4, 3, 3)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_served_by_a_template_and_keeps_its_result(name):
    kind, operator, *shapes = PRODUCTS[name]
    function = made(operator, *shapes)
    kinds = {
        workload.op for workload in read_program(function, MACHINE, None, templates=True).counts
    }
    assert kind in kinds or (kind == "matmul" and "dense" in kinds)
    assert "expression" not in kinds

    expression = read_function(function).expression
    reference = ReferenceData(expression)
    inputs = {
        n: relax.Var(n, relax.TensorType(t.shape, "float32")) for n, t in expression.inputs.items()
    }
    module = module_of(list(inputs.values()), *as_operators(expression, inputs))
    run = relax.VirtualMachine(relax.build(module, "llvm"), tvm.cpu())["main"]
    result = run(*(tvm.runtime.tensor(reference.tensors[name]) for name in inputs))
    np.testing.assert_allclose(result.numpy(), reference.expected, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda: made(guarded(8), (3, 9), (4, 3, 3)),  # Its guard also hides a real element.
        lambda: made(
            lambda x, w: topi.nn.conv3d_ncdhw(x, w, 1, 0, 1, 1), (1, 2, 4, 4, 4), (2,) * 5
        ),
        lambda: made(lambda x: topi.einsum("ij,ij->i", x, x), (5, 64)),
        lambda: made(lambda x, y: topi.einsum("j,j->", x, y), (64,), (64,)),
        lambda: made(lambda a, b: topi.nn.dense(topi.flip(a, 1), b), (5, 6), (7, 6)),
    ],
)
def test_a_near_miss_stays_an_expression(function):
    (workload,) = read_program(function(), MACHINE, None, templates=True).counts
    assert workload.op == "expression"


def test_without_templates_a_product_stays_an_expression():
    function = made(topi.nn.dense, (5, 6), (7, 6))
    (workload,) = read_program(function, MACHINE, None, templates=False).counts
    assert workload.op == "expression"

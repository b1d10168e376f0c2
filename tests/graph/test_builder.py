"""Checks the graph builder and its fusions against NumPy and with no code generated."""

import numpy as np
import pytest

from autosched.graph import fusion
from autosched.graph.builder import GraphBuilder, constant
from autosched.graph.nodes import Export, Map, Read, Reshape, Value
from autosched.workloads.formula import FUNCTIONS, count_steps
from autosched.workloads.tensor import FLOAT32


def evaluate(nodes, known):
    """Returns the array of the last node's only input."""

    def array(value):
        return known[value] if value.constant is None else value.constant

    def compute(formula, shape):
        if not isinstance(formula, Read):
            return FUNCTIONS[formula.function](*(compute(x, shape) for x in formula.operands))
        offset, strides = formula.walk(len(shape))
        places = offset + np.tensordot(strides, np.indices(shape), 1)
        return array(formula.value).ravel()[places]

    for node in nodes[:-1]:
        if isinstance(node, Reshape):
            known[node.output] = array(node.source).reshape(node.output.shape)
        else:
            known[node.output] = compute(node.formula, node.output.shape)
    return array(nodes[-1].values)


def random_step(rng, graph, value, array):
    rank = array.ndim
    match rng.integers(6):
        case 0 | 1:
            order = rng.permutation(rank).tolist()
            return graph.transpose(value, order), array.transpose(order)
        case 2:
            shape = tuple(rng.permutation(array.shape).tolist())
            return graph.reshape(value, shape), array.reshape(shape)
        case 3:
            other = rng.standard_normal(array.shape[rng.integers(rank + 1) :]).astype(np.float32)
            return graph.apply("mul", value, constant(other)), array * other
        case 4:
            axis = int(rng.integers(rank))
            kept = range(array.shape[axis] // 4, array.shape[axis], int(rng.integers(1, 3)))
            return graph.slice(value, {axis: kept}), array.take(kept, axis)
    return graph.apply("add", value, graph.apply("tanh", value)), array + np.tanh(array)


@pytest.mark.parametrize("is_constant", [False, True])
def test_random_views_over_axes_of_size_one_are_right(is_constant):
    for seed in range(400):
        rng, graph = np.random.default_rng(seed), GraphBuilder()
        shape = tuple(rng.choice([1, 1, 2, 9], rng.integers(1, 5)).tolist())
        array = rng.standard_normal(shape).astype(np.float32)
        value = constant(array) if is_constant else Value(shape, FLOAT32)
        known = {value: array}
        for _ in range(8):
            value, array = random_step(rng, graph, value, array)
        nodes = fusion.fuse_maps([*graph.nodes, Export(None, value)])
        np.testing.assert_allclose(evaluate(nodes, known), array, rtol=1e-5, err_msg=str(seed))


def test_a_slice_of_a_broadcast_constant_stays_inside_it():
    graph = GraphBuilder()
    wide = graph.broadcast(constant(np.array([7.0])), (1000,))
    assert graph.slice(wide, {0: range(10, 900)}).constant.tolist() == [7.0] * 890


def test_a_chain_of_thousands_of_steps_becomes_kernels_of_bounded_size():
    graph, value = GraphBuilder(), Value((8,), FLOAT32)
    for _ in range(3000):
        value = graph.apply("tanh", value)
    nodes = fusion.fuse_maps([*graph.nodes, Export(None, value)])
    steps = [count_steps(node.formula) for node in nodes if isinstance(node, Map)]
    assert sum(steps) == 3000
    assert max(steps) < 100 and len(steps) < 100

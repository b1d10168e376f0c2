"""Builds reductions, and the normalizations that are made of them. All keep the reduced axes.

A variance comes from centred values: the mean square less the squared mean would cancel.
"""

from collections.abc import Sequence

from autosched.graph.builder import GraphBuilder
from autosched.graph.nodes import Value
from autosched.workloads.pool2d import Pool2d

# With fewer channels, most lanes of a block would be padding.
LEAST_POOLED_CHANNELS = 4


def reduce(graph: GraphBuilder, function: str, x: Value, axes: Sequence[int]) -> Value:
    """Returns a sum, mean or max. Over whole images it is a pooling, which reads blocks too."""
    images, order = graph.untransposed(x)
    if function != "sum" and len(order) == 4 and {order[axis] for axis in axes} == {2, 3}:
        batch, channels, height, width = images.shape
        if channels >= LEAST_POOLED_CHANNELS:
            pool = Pool2d(function, batch, channels, image=(height, width), kernel=(height, width))
            return graph.transpose(graph.kernel(pool, data=images), order)
    return graph.reduce(function, x, axes)


def minimum(graph: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    return graph.apply("neg", graph.reduce("max", graph.apply("neg", x), axes))


def variance(graph: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    centred = graph.apply("sub", x, reduce(graph, "mean", x, axes))
    return reduce(graph, "mean", graph.apply("mul", centred, centred), axes)


def deviation(graph: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    return graph.apply("sqrt", variance(graph, x, axes))


def standardized(graph: GraphBuilder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Returns `x` with a mean of zero and a variance of one."""
    centred = graph.apply("sub", x, graph.reduce("mean", x, axes))
    return rms_normalized(graph, centred, axes, epsilon)


def rms_normalized(graph: GraphBuilder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Returns `x` with a mean square of one."""
    mean_square = graph.reduce("mean", graph.apply("mul", x, x), axes)
    spread = graph.apply("sqrt", graph.apply("add", mean_square, epsilon))
    return graph.apply("mul", x, graph.apply("div", 1.0, spread))


def softmax(graph: GraphBuilder, x: Value, axis: int) -> Value:
    powers = graph.apply("exp", graph.apply("sub", x, graph.reduce("max", x, [axis])))
    return graph.apply("div", powers, graph.reduce("sum", powers, [axis]))


def log_softmax(graph: GraphBuilder, x: Value, axis: int) -> Value:
    shifted = graph.apply("sub", x, graph.reduce("max", x, [axis]))
    total = graph.reduce("sum", graph.apply("exp", shifted), [axis])
    return graph.apply("sub", shifted, graph.apply("log", total))

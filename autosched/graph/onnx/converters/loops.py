"""Converts Loop and Scan, whose bodies are graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from tvm import relax, te
from tvm.relax import op

from autosched.graph.onnx.agreement import with_common_sizes
from autosched.graph.onnx.converters.looping import (
    Step,
    allocated,
    repeat,
    row_of,
    scan,
    stacked_type,
    typical_count,
    with_row,
)
from autosched.graph.onnx.converters.node import (
    Node,
    constant,
    dtype_of,
    fixed_shape,
    is_constant,
    is_same_size,
    like,
    shape_of,
)
from autosched.graph.onnx.converters.shapes import symbols, viewed

# This emits a graph's nodes for some inputs, and returns its outputs.
Inline = Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]

_ENDLESS = 2**63 - 1
_FIRST_ROOM = 16  # The rows that an output starts with, if only a run can tell how many it gets.
_MOST_UNROLLED_STEPS = 64


def convert_scan(node: Node, inline: Inline) -> Any:
    if node.written_opset < 9:
        raise ValueError("it has the batch axis of opset 8")
    count = node.attributes["num_scan_inputs"]
    state_count = len(node.inputs) - count
    output_count = len(node.proto.output) - state_count
    given_axes = node.attributes.get("scan_input_axes", [0] * count)
    reversed_inputs = node.attributes.get("scan_input_directions", [0] * count)
    states, sequences = node.inputs[:state_count], node.inputs[state_count : len(node.inputs)]
    axes = [axis % x.ty.ndim for axis, x in zip(given_axes, sequences, strict=True)]
    labels = [
        ["steps" if own == axis else None for own in range(x.ty.ndim)]
        for x, axis in zip(sequences, axes, strict=True)
    ]
    sequences = with_common_sizes(node, sequences, labels)
    steps = shape_of(sequences[0])[axes[0]]

    def body(number: Any, before: list[Any]) -> tuple[list[Any], list[Any]]:
        rows = [
            row_of(node.builder, x, steps - 1 - number if is_reversed else number, axis)
            for x, axis, is_reversed in zip(sequences, axes, reversed_inputs, strict=True)
        ]
        outputs = inline(node.attributes["body"], [*before, *rows])
        return outputs[:state_count], outputs[state_count:]

    last, stacks = scan(node, steps, states, body)
    output_axes = node.attributes.get("scan_output_axes", [0] * output_count)
    reversed_outputs = node.attributes.get("scan_output_directions", [0] * output_count)
    return relax.Tuple([*last, *map(_arranged, stacks, output_axes, reversed_outputs)])


def _arranged(stack: Any, axis: int, is_reversed: int) -> Any:
    """Returns the rows in their order, and along their axis."""
    order = list(range(1, stack.ty.ndim))
    order.insert(axis % stack.ty.ndim, 0)
    return op.permute_dims(op.flip(stack, 0) if is_reversed else stack, order)


def convert_loop(node: Node, inline: Inline, count: Any) -> Any:
    """Converts a Loop. Its `count` is given if the import can tell it from sizes."""
    if not all(isinstance(x.ty, relax.TensorType) for x in node.inputs if x is not None):
        raise ValueError("it carries a sequence or an optional value")
    loop = _Loop(node, inline, _trip_count(node) if count is None else count)
    varying: set[tuple[int, int]] = set()
    # A state's size varies if a step changes it, and may then make other sizes vary.
    while (trial := loop.trial(varying)).changed - varying:
        if not varying and loop.can_unroll(trial):
            return relax.Tuple(loop.unrolled())
        varying |= trial.changed
    if not trial.has_even_rows:
        if loop.can_unroll(trial):
            return relax.Tuple(loop.unrolled())
        # Exporters declare shapes loosely, so those come last, and each step checks them.
        trial = replace(loop, inline=partial(_as_declared, node, inline)).trial(set())
        if trial.changed or not trial.has_even_rows:
            raise ValueError("the shape of a scan output may differ from step to step")
    return relax.Tuple(loop.emitted(trial))


def _as_declared(
    node: Node, inline: Inline, graph: onnx.GraphProto, inputs: Sequence[Any]
) -> list[Any]:
    """Emits a body, and gives each output of an unknown shape the one that the file declares."""
    outputs = inline(graph, inputs)
    for number, entry in enumerate(graph.output):
        sizes = [axis.dim_value for axis in entry.type.tensor_type.shape.dim]
        value = outputs[number]
        if fixed_shape(value) is None and all(sizes) and len(sizes) == value.ty.ndim:
            outputs[number] = node.builder.match_cast(
                value, relax.TensorType(sizes, dtype_of(value))
            )
    return outputs


def _trip_count(node: Node) -> Any:
    given = node.inputs[0]
    if given is None:
        return _ENDLESS
    if is_constant(given):
        return max(0, int(given.value.numpy().item()))
    return symbols(node, op.maximum(op.reshape(given, [1]), like(0, given)))[0]


@dataclass(frozen=True)
class _Trial:
    """Holds a Loop's step for one choice of the sizes that vary, and what it has shown."""

    step: Step
    stops: bool  # Whether its condition can be false.
    changed: set[tuple[int, int]]  # The number and the axis of each state whose size changes.
    has_even_rows: bool


@dataclass(frozen=True)
class _Loop:
    """Lays out a Loop's states as its own, its stacks, and if it stops, a flag and a count.

    The flag comes first, and the count last.
    """

    node: Node
    inline: Inline
    count: Any

    @property
    def initial(self) -> list[Any]:
        return [self.node.tensor(number) for number in range(2, len(self.node.inputs))]

    def trial(self, varying: set[tuple[int, int]]) -> _Trial:
        node, builder = self.node, self.node.builder
        with Step(builder) as step:
            before = [
                step.state(_loosened(step, x, {axis for n, axis in varying if n == number}))
                for number, x in enumerate(self.initial)
            ]
            goes_on, after, rows = self._body(_as_tensor(node, [], step.index), before)
            stops = not (_is_true(node.inputs[1]) and _is_true(goes_on))
            step.results += after
            for row in (row for row in rows if isinstance(row.ty.shape, relax.ShapeExpr)):
                stack = step.state(stacked_type(step.varying_size() if stops else self.count, row))
                if stops:
                    stack = _with_room(node, stack, step.index)
                step.results.append(with_row(builder, stack, step.index, row))
            if stops:
                step.states.insert(0, relax.Var("goes_on", relax.TensorType((), "bool")))
                step.results.insert(0, node.emit(op.reshape(goes_on, ())))
                step.state(relax.TensorType([1], "int64"))
                step.results.append(_as_tensor(node, [1], step.index + 1))
        has_even_rows = not any(map(step.decides_shape_of, rows))
        return _Trial(step, stops, _changed(before, after), has_even_rows)

    def emitted(self, trial: _Trial) -> list[Any]:
        node, step, states = self.node, trial.step, self.initial
        kinds = [state.ty for state in (step.states[1:-1] if trial.stops else step.states)]
        stack_kinds = kinds[len(states) :]
        if not trial.stops:
            stacks = [allocated(node.builder, kind) for kind in stack_kinds]
            calls = typical_count(node, self.count)
            last = repeat(node.builder, step, self.count, [*states, *stacks], calls=calls)
            return list(map(node.builder.match_cast, last, map(step.outer_type, kinds)))

        flag = constant(True) if node.inputs[1] is None else node.inputs[1]
        stacks = [allocated(node.builder, _with_rows(kind, _FIRST_ROOM)) for kind in stack_kinds]
        first = [node.emit(op.reshape(flag, ())), *states, *stacks, constant(np.zeros(1, np.int64))]
        _, *last, done = repeat(node.builder, step, self.count, first, stops=True)
        last = list(map(node.builder.match_cast, last, map(step.outer_type, kinds)))
        if not stacks:
            return last
        (rows,) = symbols(node, node.builder.match_cast(done, step.states[-1].ty))
        filled = [viewed(stack, [rows, *shape_of(stack)[1:]]) for stack in last[len(states) :]]
        return [*last[: len(states)], *filled]

    def can_unroll(self, trial: _Trial) -> bool:
        is_short = isinstance(self.count, int) and 0 < self.count <= _MOST_UNROLLED_STEPS
        return is_short and not trial.stops

    def unrolled(self) -> list[Any]:
        """Writes out each step, which then has fixed shapes and so gets tuned kernels."""
        states, steps = self.initial, []
        for number in range(self.count):
            _, states, rows = self._body(constant(np.int64(number)), states)
            steps.append([self.node.emit(op.expand_dims(row, 0)) for row in rows])
        return [*states, *(op.concat(rows, axis=0) for rows in zip(*steps, strict=True))]

    def _body(self, number: Any, states: list[Any]) -> tuple[Any, list[Any], list[Any]]:
        """Emits the body, and returns its condition, its next states and its rows."""
        graph = self.node.attributes["body"]
        number_shape, flag_shape = (
            [1] * len(x.type.tensor_type.shape.dim) for x in graph.input[:2]
        )
        if is_constant(number):
            number = constant(number.value.numpy().reshape(number_shape))
        elif number_shape:
            number = self.node.emit(op.reshape(number, number_shape))
        # A step runs only while the condition holds.
        goes_on, *outputs = self.inline(
            graph, [number, constant(np.ones(flag_shape, bool)), *states]
        )
        return goes_on, outputs[: len(states)], outputs[len(states) :]


def _is_true(condition: Any) -> bool:
    return condition is None or (is_constant(condition) and bool(condition.value.numpy()))


def _as_tensor(node: Node, shape: list[int], number: Any) -> Any:
    return node.compute("step_number", shape, lambda _, value: value, number)


def _loosened(step: Step, x: Any, axes: set[int]) -> Any:
    sizes = [step.varying_size() if axis in axes else n for axis, n in enumerate(shape_of(x))]
    return relax.TensorType(sizes, dtype_of(x))


def _changed(before: list[Any], after: list[Any]) -> set[tuple[int, int]]:
    changed = set()
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        if old.ty.ndim != new.ty.ndim:
            raise ValueError("a step changes the rank of a value that it carries")
        has_sizes = isinstance(new.ty.shape, relax.ShapeExpr)
        for axis, size in enumerate(shape_of(old)):
            if not (has_sizes and is_same_size(size, shape_of(new)[axis])):
                changed.add((number, axis))
    return changed


def _with_rows(kind: Any, rows: Any) -> Any:
    return relax.TensorType([rows, *kind.shape.values[1:]], kind.dtype)


def _with_room(node: Node, stack: Any, number: Any) -> Any:
    """Returns the stack, or a copy of twice its size if it has no row of this number."""

    def doubled(source: Any) -> Any:
        rows, *others = source.shape
        return te.compute(
            [2 * rows, *others], lambda row, *at: source(row % rows, *at), name="grown"
        )

    builder = node.builder
    with Step(builder) as growth:
        full = growth.state(_with_rows(stack.ty, growth.varying_size()))
        growth.results.append(builder.emit_te(doubled, full))
    # A loop of one step or none is a branch that leaves the memory plan on.
    is_full = (number >= shape_of(stack)[0]).astype("int64")
    (grown,) = repeat(builder, growth, is_full, [stack], calls=1)
    return builder.match_cast(grown, growth.outer_type(full.ty))

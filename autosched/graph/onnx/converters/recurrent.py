"""Converts LSTM, GRU and RNN into one product for all the inputs, and a loop over the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from autosched.graph.onnx.converters.gate_functions import Activation, activations_of
from autosched.graph.onnx.converters.looping import row_of, scan
from autosched.graph.onnx.converters.node import (
    Node,
    constant,
    converts,
    dtype_of,
    is_constant,
    like,
    shape_of,
)

# A loop's calls cost about as much as a small step. Up to here, a layer is written out in full.
_MOST_UNROLLED_STEPS = 16
_WEIGHTS, _FEEDBACK, _BIASES, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(1, 8)

# This gets the input's share of the gates and the states, and returns the next states.
Advance = Callable[[Any, list[Any]], list[Any]]


@dataclass(frozen=True)
class _Direction:
    """Gives a cell the parameters of one direction of a layer."""

    node: Node
    number: int
    activations: list[Activation]

    @property
    def size(self) -> int:
        return shape_of(self.node.inputs[_FEEDBACK])[-1]

    def input(self, number: int) -> Any:
        """Returns this direction's part of one of the node's inputs, or None if it is absent."""
        tensor = self.node.inputs[number]
        if tensor is None:
            return None
        if is_constant(tensor):
            return constant(tensor.value.numpy()[self.number])
        return self.node.emit(op.squeeze(_part(self.node, tensor, 0, self.number, 1), [0]))

    def gates(self, tensor: Any, first: int, count: int = 1, *, axis: int = -1) -> Any:
        """Returns the part of a tensor that belongs to some gates."""
        axis %= tensor.ty.ndim
        return _part(self.node, tensor, axis, first * self.size, count * self.size)

    def transposed(self, weights: Any) -> Any:
        """Keeps a constant one, so that a step holds it, and it is packed when compiling."""
        if is_constant(weights):
            return constant(np.ascontiguousarray(weights.value.numpy().T))
        return self.node.emit(op.permute_dims(weights))

    def biases(self) -> list[Any]:
        """Returns the input's bias and the state's, or nothing."""
        if (both := self.input(_BIASES)) is None:
            return []
        count = shape_of(both)[0] // (2 * self.size)
        return [self.gates(both, 0, count), self.gates(both, count, count)]

    def activated(self, number: int, x: Any) -> Any:
        if (bound := self.node.attributes.get("clip")) is not None:
            x = op.clip(x, -bound, bound)
        return self.node.emit(self.activations[number](self.node.emit(x)))


# A cell returns the biases that go with the input's product, and its step.
Cell = Callable[[_Direction], tuple[list[Any], Advance]]


@converts("RNN")
def _rnn(node: Node) -> Any:
    return _layer(node, _plain_cell, ["tanh"], [_HIDDEN])


@converts("GRU")
def _gru(node: Node) -> Any:
    is_linear = node.attributes.get("linear_before_reset")
    cell = _late_reset_cell if is_linear else _early_reset_cell
    return _layer(node, cell, ["sigmoid", "tanh"], [_HIDDEN])


@converts("LSTM")
def _lstm(node: Node) -> Any:
    return _layer(node, _lstm_cell, ["sigmoid", "tanh", "tanh"], [_HIDDEN, _CELL])


def _plain_cell(way: _Direction) -> tuple[list[Any], Advance]:
    feedback = way.transposed(way.input(_FEEDBACK))

    def advance(from_input: Any, states: list[Any]) -> list[Any]:
        return [way.activated(0, op.add(op.matmul(states[0], feedback), from_input))]

    return way.biases(), advance


def _late_reset_cell(way: _Direction) -> tuple[list[Any], Advance]:
    """Returns a GRU's cell that resets the state's product, so that one product serves a step."""
    feedback = way.transposed(way.input(_FEEDBACK))
    biases = way.biases()

    def advance(from_input: Any, states: list[Any]) -> list[Any]:
        (hidden,) = states
        product = op.matmul(hidden, feedback)
        from_state = way.node.emit(op.add(product, biases[1]) if biases else product)
        update, reset = (
            way.activated(0, op.add(way.gates(from_input, gate), way.gates(from_state, gate)))
            for gate in range(2)
        )
        remembered = op.multiply(reset, way.gates(from_state, 2))
        candidate = way.activated(1, op.add(way.gates(from_input, 2), remembered))
        return [_blended(way.node, update, hidden, candidate)]

    return biases[:1], advance


def _early_reset_cell(way: _Direction) -> tuple[list[Any], Advance]:
    """Returns a GRU's cell that resets the state itself, before a second product."""
    weights = way.input(_FEEDBACK)
    gate_feedback = way.transposed(way.gates(weights, 0, 2, axis=0))
    candidate_feedback = way.transposed(way.gates(weights, 2, axis=0))

    def advance(from_input: Any, states: list[Any]) -> list[Any]:
        (hidden,) = states
        sums = op.add(op.matmul(hidden, gate_feedback), way.gates(from_input, 0, 2))
        both = way.activated(0, sums)
        remembered = op.matmul(op.multiply(way.gates(both, 1), hidden), candidate_feedback)
        candidate = way.activated(1, op.add(remembered, way.gates(from_input, 2)))
        return [_blended(way.node, way.gates(both, 0), hidden, candidate)]

    return way.biases(), advance


def _blended(node: Node, update: Any, hidden: Any, candidate: Any) -> Any:
    renewed = op.multiply(op.subtract(like(1, update), update), candidate)
    return node.emit(op.add(renewed, op.multiply(update, hidden)))


def _lstm_cell(way: _Direction) -> tuple[list[Any], Advance]:
    node = way.node
    feedback = way.transposed(way.input(_FEEDBACK))
    given = way.input(_PEEPHOLES)
    peepholes = [] if given is None else [way.gates(given, number) for number in range(3)]
    input_gate, output_gate, forget_gate, cell_gate = range(4)

    def advance(from_input: Any, states: list[Any]) -> list[Any]:
        hidden, cell = states
        sums = node.emit(op.add(op.matmul(hidden, feedback), from_input))

        def gate(number: int, seen: Any) -> Any:
            x = way.gates(sums, number)
            return way.activated(
                0, op.add(x, op.multiply(peepholes[number], seen)) if peepholes else x
            )

        admits = gate(input_gate, cell)
        if node.attributes.get("input_forget"):
            keeps = op.subtract(like(1, admits), admits)
        else:
            keeps = gate(forget_gate, cell)
        added = op.multiply(admits, way.activated(1, way.gates(sums, cell_gate)))
        cell = node.emit(op.add(op.multiply(keeps, cell), added))
        return [node.emit(op.multiply(gate(output_gate, cell), way.activations[2](cell))), cell]

    return way.biases(), advance


def _layer(node: Node, cell: Cell, usual: list[str], state_inputs: Sequence[int]) -> Any:
    """Returns the hidden state of every step, and then each state after the last one."""
    direction = node.text("direction", "forward")
    count = 2 if direction == "bidirectional" else 1
    activations = activations_of(node, usual * count)
    running = _running(node)
    sequences, finals = [], []
    for number in range(count):
        way = _Direction(node, number, activations[number * len(usual) :])
        states = [_initial(way, source) for source in state_inputs]
        backwards = number == 1 or direction == "reverse"
        last, sequence = _run(way, cell, states, running, backwards=backwards)
        sequences.append(op.expand_dims(sequence, 1))
        finals.append([op.expand_dims(state, 0) for state in last])
    results = [_joined(node, sequences, axis=1)]
    results += [_joined(node, states, axis=0) for states in zip(*finals, strict=True)]
    return relax.Tuple(results)


def _initial(way: _Direction, source: int) -> Any:
    if (given := way.input(source)) is not None:
        return given
    x = way.node.inputs[0]
    batch = shape_of(x)[1]
    if isinstance(batch, int):
        return constant(np.zeros((batch, way.size), dtype_of(x)))
    return way.node.emit(op.broadcast_to(like(0, x), [batch, way.size]))


def _running(node: Node) -> Any:
    """Returns whether each sequence reaches each step, or None if all of them do."""
    lengths = node.inputs[_LENGTHS]
    steps, batch, _ = shape_of(node.inputs[0])
    if lengths is None:
        return None
    if is_constant(lengths) and isinstance(steps, int) and (lengths.value.numpy() == steps).all():
        return None

    def fits(at: list[Any], given: Any, most: Any) -> Any:
        return tirx.all(given(*at) >= 0, given(*at) <= most)

    node.require("a sequence's length is out of range", fits, lengths, steps)
    return node.compute("running", [steps, batch, 1], lambda at, ends: at[0] < ends[at[1]], lengths)


def _run(
    way: _Direction, cell: Cell, states: list[Any], running: Any, *, backwards: bool
) -> tuple[list[Any], Any]:
    """Returns the last states of one direction, and its hidden state at every step."""
    node, x = way.node, way.node.inputs[0]
    steps, batch, width = shape_of(x)
    biases, advance = cell(way)
    # The input's share of the gates does not depend on the state: one product gives all steps.
    weights = way.transposed(way.input(_WEIGHTS))
    shares = op.matmul(op.reshape(x, [steps * batch, width]), weights)
    for bias in biases:
        shares = op.add(shares, bias)
    shares = node.emit(op.reshape(shares, [steps, batch, shape_of(weights)[1]]))

    def step(number: Any, before: list[Any]) -> tuple[list[Any], list[Any]]:
        after = advance(_row(node, shares, number), before)
        if running is None:
            return after, after[:1]
        goes_on = _row(node, running, number)
        kept = [node.emit(op.where(goes_on, *pair)) for pair in zip(after, before, strict=True)]
        return kept, [node.emit(op.where(goes_on, after[0], like(0, x)))]

    if isinstance(steps, int) and steps <= _MOST_UNROLLED_STEPS:
        rows = {}
        for number in reversed(range(steps)) if backwards else range(steps):
            states, (rows[number],) = step(number, states)
        joined = op.concat([rows[number] for number in range(steps)], 0)
        sequence = node.emit(op.reshape(joined, [steps, batch, way.size]))
    else:
        states, (sequence,) = scan(node, steps, states, step, backwards=backwards)
    if running is not None:  # An empty sequence ends with zeros, whatever it began with.
        has_steps = _row(node, running, 0)
        states = [node.emit(op.where(has_steps, state, like(0, x))) for state in states]
    return states, sequence


def _row(node: Node, tensor: Any, number: Any) -> Any:
    if isinstance(number, int):
        return node.emit(op.squeeze(_part(node, tensor, 0, number, 1), [0]))
    return row_of(node.builder, tensor, number)


def _part(node: Node, tensor: Any, axis: int, start: int, size: int) -> Any:
    if is_constant(tensor):
        return constant(tensor.value.numpy().take(range(start, start + size), axis))
    return node.emit(op.strided_slice(tensor, [axis], [start], [start + size]))


def _joined(node: Node, parts: Sequence[Any], axis: int) -> Any:
    return node.emit(op.concat(list(parts), axis) if len(parts) > 1 else parts[0])

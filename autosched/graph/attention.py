"""Finds a softmax between two batched products, and makes the three one kernel.

Apart, they would take the whole matrix of scores through memory seven times. The kernel also reads
and writes each head where it lies, so the transposes around it are left out.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from autosched.backends.registry import is_served
from autosched.devices.machine import Machine
from autosched.graph.builder import GraphBuilder, constant
from autosched.graph.nodes import KernelCall, Map, Node, Read, Reshape, Value, without_dead_nodes
from autosched.graph.patterns import Patterns, number
from autosched.graph.strides import Placement, common_shape, joined, placements, regrouped
from autosched.workloads.attention import ADDS, REPLACES, STORED, Attention, Mask
from autosched.workloads.matmul import BatchMatmul
from autosched.workloads.ranges import is_fixed
from autosched.workloads.tensor import Shape
from autosched.workloads.view import View

_MOST_MASKS = 4


class _Masking(NamedTuple):
    kind: str
    mask: Value
    shape: Shape  # That of the scores, where the mask meets them.


class _Scoring(NamedTuple):
    product: KernelCall
    scale: float = 1.0
    maskings: tuple[_Masking, ...] = ()


def has_fused_attention(machine: Machine) -> bool:
    return is_served(Attention(heads=(1,), rows=1, depth=1, length=1, value_columns=1), machine)


def fuse_attention(nodes: list[Node], kind: type[Attention]) -> list[Node]:
    """Returns the nodes with each attention as one. No map or epilogue may be fused yet."""
    finder = _Finder(nodes, kind)
    found = {new[-1].output: new for node in nodes if (new := finder.mixing_at(node))}
    return without_dead_nodes([new for node in nodes for new in found.get(node.output, [node])])


class _Finder(Patterns):
    """Walks back from the second product to the first."""

    def __init__(self, nodes: list[Node], kind: type[Attention]) -> None:
        super().__init__(nodes)
        self._kind = kind
        self._readers = {value: node for node in nodes for value in node.inputs}

    def mixing_at(self, node: Node) -> list[Node] | None:
        """Returns the nodes for an attention whose second product this is. Its call is the last."""
        if not _is_batched_product(node):
            return None
        assert isinstance(node, KernelCall)
        shares = self._before_reshape(node.operands["data"])
        cleared = self.operands(shares, "ifnan")
        clears_nan = bool(cleared) and number(cleared[1]) == 0
        softmax = cleared[0] if clears_nan else shares
        # A model that also returns the shares needs the scores in memory anyway.
        is_private = all(self.uses[v] == 1 for v in (node.operands["data"], shares, softmax))
        if not (is_private and len(shares.shape) > 1 and (found := self.before_softmax(softmax))):
            return None
        masked, totals = found
        if totals.shape != (*shares.shape[:-1], 1):
            return None
        fused = (self._fused(node, each, clears_nan) for each in self._scorings(masked))
        return next(filter(None, fused), None)

    def _before_reshape(self, value: Value) -> Value:
        """Looks past a reshape that only regroups the rows, as ONNX's upgrade of a Softmax does."""
        node = self.makers.get(value)
        keeps_rows = isinstance(node, Reshape) and node.source.shape[-1:] == value.shape[-1:]
        return node.inputs[0] if node and keeps_rows else value

    def _scorings(self, value: Value, most_masks: int = _MOST_MASKS) -> Iterator[_Scoring]:
        value = self._before_reshape(value)
        if _is_batched_product(product := self.makers.get(value)):
            assert isinstance(product, KernelCall)
            yield _Scoring(product)
        if scaled := self.unscaled(value):
            for scoring in self._scorings(scaled[0], most_masks=0):
                yield scoring._replace(scale=scoring.scale * scaled[1])
        steps = [(ADDS, mask, x) for mask, x in self.either_way(value, "add")]
        if replaced := self.operands(value, "ifnan"):
            steps.append((REPLACES, replaced[0], replaced[1]))
        for kind, mask, x in steps:
            if x.shape != value.shape or not most_masks:
                continue
            changes_nothing = kind == ADDS and mask.constant is not None and not mask.constant.any()
            own = () if changes_nothing else (_Masking(kind, mask, value.shape),)
            for scoring in self._scorings(x, most_masks - 1):
                yield scoring._replace(maskings=scoring.maskings + own)

    def _fused(self, mixing: KernelCall, scoring: _Scoring, clears_nan: bool) -> list[Node] | None:
        first = scoring.product
        *lead, rows, length = mixing.operands["data"].shape
        depth, columns = first.workload.sizes[2], mixing.workload.sizes[3]
        shapes = [first.output.shape, *(masking.shape for masking in scoring.maskings)]
        has_same_scores = all(shape[-2:] == (rows, length) for shape in shapes)
        if not (has_same_scores and is_fixed(depth, columns) and first.workload.sizes[3] == length):
            return None
        added = GraphBuilder()
        scores_lead = first.output.shape[:-2]
        keys = self._matrices(first.operands["weights"], (*scores_lead, depth, length), swap=True)
        if keys is None:  # They lie along the length, so they are transposed after all.
            source = first.operands["weights"]
            *order, down, across = range(len(source.shape))
            swapped = added.transpose(source, [*order, across, down])
            keys = self._matrices(swapped, (*scores_lead, length, depth))
        inputs = {
            "queries": self._matrices(first.operands["data"], (*scores_lead, rows, depth)),
            "keys": keys,
            "values": self._matrices(mixing.operands["weights"], (*lead, length, columns), 1.0),
        }
        for place, (_, mask, shape) in enumerate(scoring.maskings):
            inputs[f"mask{place}"] = self._matrices(mask, shape, 1.0)
        found = {name: placed for name, placed in inputs.items() if placed}
        if len(found) < len(inputs):
            return None
        for output in self._outputs(mixing.output, (*lead, rows, columns)):
            placed = found | {"output": output}
            if not (heads := common_shape([joined(each.axes[:-2]) for each in placed.values()])):
                continue
            views = {name: _view(each, heads) for name, each in placed.items()}
            masks = (Mask(m.kind, views[f"mask{n}"]) for n, m in enumerate(scoring.maskings))
            workload = self._kind(
                heads=heads,
                rows=rows,
                depth=depth,
                length=length,
                value_columns=columns,
                views=tuple(views[name] for name in STORED),
                masks=tuple(masks),
                clears_nan=clears_nan,
            )
            scale = scoring.scale * math.prod(each.scale for each in found.values())
            operands = {name: each.base for name, each in found.items()}
            call = KernelCall(output.base, workload, operands | {"scale": constant(scale)})
            return [*added.nodes, call]
        return None

    def _matrices(
        self, value: Value, shape: Shape, scale: float | None = None, *, swap: bool = False
    ) -> Placement | None:
        """Returns the earliest placement that the kernel can read. Any `scale` must be its own."""
        if len(value.shape) > len(shape):
            return None
        for placed in placements(value, self):
            spread = placed.viewed(Read.broadcast(value, shape), shape)
            if spread and swap:
                spread = replace(spread, axes=(*spread.axes[:-2], *spread.axes[:-3:-1]))
            if spread and _has_rows(spread) and scale in (None, spread.scale):
                return spread
        return None

    def _outputs(self, result: Value, shape: Shape) -> Iterator[Placement]:
        """Yields where the kernel can write, from the last view of its result backwards."""
        chain = [result]
        while self.uses[chain[-1]] == 1 and _only_moves(reader := self._readers[chain[-1]]):
            assert reader.output
            chain.append(reader.output)
        for value in reversed(chain):
            for placed in placements(value, self):
                inverse = placed.inverse(value, shape) if placed.base is result else None
                if inverse and _has_rows(inverse):
                    yield inverse


def _is_batched_product(node: Node | None) -> bool:
    return isinstance(node, KernelCall) and isinstance(node.workload, BatchMatmul)


def _only_moves(node: Node) -> bool:
    return isinstance(node, Reshape) or (isinstance(node, Map) and isinstance(node.formula, Read))


def _has_rows(placed: Placement) -> bool:
    """Tells whether its rows lie at an even distance, each with its elements side by side."""
    rows, row = placed.axes[-2:]
    return len(rows) <= 1 and [run.stride for run in row] in ([], [1])


def _view(placed: Placement, heads: Shape) -> View:
    axes = regrouped(joined(placed.axes[:-2]), heads)
    assert axes is not None
    strides = (runs[0].stride if runs else 0 for runs in (*axes, placed.axes[-2]))
    return View(placed.base.size, placed.offset, tuple(strides))

"""Decides which rows NNFusion gets, and works out which layers will then use them.

NNFusion matches a row by its shapes alone. So a row is held back wherever a layer that it does not
compute would match it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from autosched.formats.exports.nnfusion_ops import CONV_ADD_RELU, CONV_RELU, Operator, operators_of
from autosched.formats.exports.selection import Selected, Selector, Standing
from autosched.formats.exports.settings import ExportSettings
from autosched.workloads.base import Workload
from autosched.workloads.uses import ModelGraph, Product, Use, product_of

_FUSED_AS = {
    Use.RELU: CONV_RELU,
    Use.BIAS_RELU: CONV_ADD_RELU,
    Use.TENSOR_RELU: CONV_ADD_RELU,
    Use.SECOND_RELU: CONV_ADD_RELU,
}
_WARNINGS = {
    Standing.OTHER_FORM: (
        f"the model has {Use.TENSOR_RELU}, which the bias form would get wrong. "
        "Export with --add-form tensor"
    ),
    Standing.CRASHES: f"NNFusion crashes if it fuses the model's {Use.SECOND_RELU}",
    Standing.TRANSPOSED: f"the model has {Use.TRANSPOSED} of these shapes, which would get it too",
    Standing.AMBIGUOUS: "another kernel of the list has the same identifier",
}


class ExportPlan:
    def __init__(
        self,
        selector: Selector,
        counts: Mapping[Workload, int],
        graphs: Sequence[ModelGraph],
        settings: ExportSettings,
    ) -> None:
        self.counts = counts
        self.graphs = graphs
        self._settings = settings
        self._from_graphs = {workload for graph in graphs for workload in graph.listed}
        self._products = self._count_products()
        operators = list(dict.fromkeys(o for w in counts for o in self._operators(w)))
        # osdi20 joins sizes with nothing, so 11x1 and 1x11 would get each other's kernel.
        self._named = Counter(operator.identifier(settings.branch) for operator in operators)
        self._chosen = {operator: selector.select(operator.workload) for operator in operators}
        self.warnings: list[str] = []
        for operator, selected in self._chosen.items():
            if settings.admits(selected) and (objection := self._objection(operator)):
                self._chosen[operator] = replace(selected, standing=objection)
                if cause := _WARNINGS.get(objection):
                    name = operator.workload.base_op.name
                    self.warnings.append(f"left out {operator.op_type} of {name}: {cause}")
        self.written = {o: s for o, s in self._chosen.items() if settings.admits(s)}
        self.losers = [o for o, s in self._chosen.items() if s.standing is Standing.LOSER]

    def own(self, workload: Workload) -> Selected:
        """Returns the choice for the operator that is most like this line."""
        operators = self._operators(workload)
        if not operators:
            return Selected(workload, Standing.INEXPRESSIBLE)
        product = product_of(workload)
        if product not in self._products:
            product = next((p for p in self._products if p.workload == workload.base_op), product)
        candidates = self._tried_in_turn(product)
        written = (self._chosen[operator] for operator in candidates if operator in self.written)
        return next(written, self._chosen[(candidates or operators)[0]])

    def forms(self, workload: Workload) -> list[str]:
        return [o.op_type for o in self._operators(workload) if o in self.written]

    def is_unsafe(self, operator: Operator) -> bool:
        """Tells whether a row of an earlier export could do harm with this export's flags."""
        other_form = operator.workload.epilogue.bias != self._settings.adds_bias
        if operator.op_type == CONV_ADD_RELU and other_form:
            return True
        return self._harm(operator) is not None

    @cached_property
    def covered(self) -> dict[Workload, int]:
        """Returns how many layers of each listed kernel will run a row of this export."""
        layers = Counter[Workload | None]()
        for product, count in self._products.items():
            if any(operator in self.written for operator in self._tried_in_turn(product)):
                layers[product.workload] += count
        covered = {}
        # Lines that differ only in their epilogues share these layers.
        for workload in sorted(self.counts, key=lambda w: not self._settings.admits(self.own(w))):
            covered[workload] = min(self.counts[workload], layers[workload.base_op])
            layers[workload.base_op] -= covered[workload]
        return covered

    def _count_products(self) -> Counter[Product]:
        """Takes a kernel's layers from its model's graph, or else from its line."""
        products = Counter[Product]()
        for graph in self.graphs:
            products.update(graph.products)
        for workload, count in self.counts.items():
            if workload.base_op not in self._from_graphs:
                products[product_of(workload)] += count
        return products

    def _operators(self, workload: Workload) -> list[Operator]:
        return operators_of(workload, adds_bias=self._settings.adds_bias)

    def _tried_in_turn(self, product: Product) -> list[Operator]:
        """Returns what NNFusion looks up for a layer: its fused form, and then its plain one."""
        if product.workload is None or product.use is Use.TRANSPOSED:
            return []
        operators = self._operators(product.workload)
        fused = [o for o in operators if o.op_type == _FUSED_AS.get(product.use)]
        return fused + operators[:1]

    def _objection(self, operator: Operator) -> Standing | None:
        harm = self._harm(operator)
        if harm is not Standing.TRANSPOSED and not self._may_be_used(operator.workload.base_op):
            return Standing.UNUSED
        if self._named[operator.identifier(self._settings.branch)] > 1:
            return Standing.AMBIGUOUS
        return harm

    def _may_be_used(self, base_op: Workload) -> bool:
        return any(self._may_have(base_op, use) for use in Use if use is not Use.TRANSPOSED)

    def _may_have(self, base_op: Workload, use: Use) -> bool:
        """Tells whether a layer may have this product and use. Unknown sizes match any."""
        return Product(base_op, use) in self._products or Product(None, use) in self._products

    def _harm(self, operator: Operator) -> Standing | None:
        base_op = operator.workload.base_op
        if operator.op_type == CONV_ADD_RELU:
            if self._may_have(base_op, Use.SECOND_RELU):
                return Standing.CRASHES
            if self._settings.adds_bias and self._may_have(base_op, Use.TENSOR_RELU):
                return Standing.OTHER_FORM
        if operator.stands_for_transposed(self._settings.branch):
            if self._may_have(base_op, Use.TRANSPOSED):
                return Standing.TRANSPOSED
            if not self._settings.assume_untransposed:
                return Standing.TRANSPOSABLE
        return None

"""Rewrites the boolean masks that hide scores from a softmax, so that kernels can read them.

`where(keep, scores, fill)` becomes `where(isnan(mask), scores, mask)`, with the float mask
`where(keep, nan, fill)`. That is the same for every value, and only the mask is left to TVM.
"""

import math
from typing import Any

import numpy as np
import tvm
from tvm import relax

from autosched.graph.isolation import operator_name

_ON_THE_WAY = ("relax.add", "relax.reshape", "relax.where", "relax.astype")


def with_float_masks(module: Any) -> Any:
    rewriter = _Rewriter(module)
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            rewriter.builder_.update_func(name, rewriter.visit_expr(function))
    return rewriter.builder_.get()


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def visit_dataflow_block_(self, block: Any) -> Any:
        scores = _leading_to_softmax(block)
        self._masks: dict[tuple[Any, ...], Any] = {}  # Layers share their mask.
        self.builder_._begin_dataflow_block()
        for binding in block.bindings:
            is_choice = binding.var in scores and operator_name(binding) == "relax.where"
            self.builder_.emit_normalized(self._rewritten(binding) if is_choice else binding)
        return self.builder_._end_block()

    def _rewritten(self, binding: Any) -> Any:
        condition, *sides = binding.value.args
        fills = tuple(map(_number, sides))
        if fills.count(None) != 1:
            return binding
        scores = sides[fills.index(None)]
        if scores.ty.ndim < binding.var.ty.ndim:
            return binding
        if (condition, fills) not in self._masks:
            self._masks[condition, fills] = self._mask(condition, fills)
        mask = self._masks[condition, fills]
        chosen = relax.op.where(self.builder_.emit(relax.op.isnan(mask)), scores, mask)
        return relax.VarBinding(binding.var, self.builder_.normalize(chosen))

    def _mask(self, condition: Any, fills: tuple[float | None, ...]) -> Any:
        sides = [np.float32(np.nan if fill is None else fill) for fill in fills]
        if isinstance(condition, tvm.ir.GenericConst):
            return relax.const(np.where(condition.value.numpy(), *sides))
        return self.builder_.emit(relax.op.where(condition, *map(relax.const, sides)))


def _leading_to_softmax(block: Any) -> set[Any]:
    found: set[Any] = set()
    for binding in reversed(block.bindings):
        name = operator_name(binding)
        if name == "relax.nn.softmax" or (binding.var in found and name in _ON_THE_WAY):
            found.update(relax.analysis.free_vars(binding.value))
    return found


def _number(tensor: Any) -> float | None:
    """Returns the one number of a float32 constant, unless it is NaN."""
    if not isinstance(tensor, tvm.ir.GenericConst) or str(tensor.ty.dtype) != "float32":
        return None
    values = tensor.value.numpy()
    return values.item() if values.size == 1 and not math.isnan(values.item()) else None

"""Tries each kind of operator on an expression."""

from contextlib import suppress

from autosched.workloads.expression.operands import NoOperatorError
from autosched.workloads.expression.workload import Expression
from autosched.workloads.matching.maps import as_concat, as_elementwise
from autosched.workloads.matching.match import Match
from autosched.workloads.matching.products import as_product
from autosched.workloads.matching.reductions import as_pool, as_reduction
from autosched.workloads.tensor import FLOAT32


def matched(expression: Expression) -> Match:
    """Returns the operator that it is, or else the expression itself."""
    if all(tensor.dtype == FLOAT32 for tensor in expression.tensors.values()):
        for read in (as_elementwise, as_concat, as_product, as_reduction, as_pool):
            with suppress(NoOperatorError):
                return read(expression)
    return Match(expression, tuple(expression.inputs), tuple(expression.outputs))

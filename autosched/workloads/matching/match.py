"""Says which workload computes an expression, and on which of its tensors."""

from dataclasses import dataclass

from autosched.workloads.base import Workload


@dataclass(frozen=True)
class Match:
    workload: Workload
    operands: tuple[str, ...]  # The expression's tensor for each of the workload's operands.
    results: tuple[str, ...] = ("y0",)  # Those for its output, and then for any further ones.

"""Holds an expression that was read from a PrimFunc, and how the function spells it."""

from dataclasses import dataclass

from autosched.workloads.expression.workload import Expression


@dataclass(frozen=True)
class Block:
    """Says how a function spells one stage."""

    name: str
    axes: tuple[str, ...]  # The stage's name for each of the block's axes, or "" if it has none.
    loops: tuple[str, ...]  # The axis that each loop runs over, outermost first.


@dataclass(frozen=True)
class Reading:
    expression: Expression
    parameters: tuple[str, ...]  # The expression's name for each of the function's parameters.
    blocks: dict[str, Block]  # By the stage's name.

    @property
    def stage_names(self) -> dict[str, str]:
        """Returns each block's stage, by the function's name for the block."""
        return {block.name: stage for stage, block in self.blocks.items()}

"""Folds stages into those that read them, where that computes nothing twice."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from autosched.workloads.expression.simplify import simplified
from autosched.workloads.expression.terms import (
    Load,
    Stage,
    Term,
    is_position,
    is_within,
    parts_of,
    with_children,
)

# A stage that would grow past these keeps its loads.
_MOST_PARTS = 1000
_MOST_DEPTH = 48
_MOST_PARTS_IN_ALL = 20_000  # It bounds the work on many stages that read one large copy.


def inlined(stages: Sequence[Stage], outputs: Collection[str]) -> list[Stage]:
    """Returns the stages that the outputs still need. Each must have one result."""
    reads = Counter(p.tensor for stage in stages for p in stage.parts if isinstance(p, Load))
    done: dict[str, Stage] = {}
    parts_left = _MOST_PARTS_IN_ALL
    for stage in stages:
        candidates = (done.get(load.tensor) for load in stage.loads if load.tensor not in outputs)
        sources = {s.name: s for s in candidates if s and _costs_nothing(s, stage, reads[s.name])}
        (value,) = stage.values
        folded = _folded(value, sources)
        if is_within(folded, min(_MOST_PARTS, parts_left), _MOST_DEPTH):
            value = folded
            parts_left -= len(list(parts_of(value)))
        done[stage.name] = replace(stage, values=(simplified(value, stage.axes),))
    needed = set(outputs)
    for stage in reversed(done.values()):
        if stage.name in needed:
            needed.update(load.tensor for load in stage.loads)
    return [stage for stage in done.values() if stage.name in needed]


def _costs_nothing(source: Stage, reader: Stage, reads: int) -> bool:
    (value,) = source.values
    is_copy = isinstance(value, Load) and all(map(is_position, value.indices))
    is_read_once = reads == 1 and reader.steps <= source.steps and not reader.reduced
    return not source.reduced and (is_copy or isinstance(value, float) or is_read_once)


def _folded(term: Term, sources: Mapping[str, Stage]) -> Term:
    term = with_children(term, lambda child: _folded(child, sources))
    if isinstance(term, Load) and term.tensor in sources:
        return sources[term.tensor].value_at(term.indices)
    return term

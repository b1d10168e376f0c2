"""Refuses an expression whose stages do not fit its tensors."""

import re
from collections.abc import Iterator, Mapping, Sequence

from autosched.errors import InputError
from autosched.workloads.expression.evaluate import index_range, linear_form
from autosched.workloads.expression.terms import GUARD, Call, Index, Load, Stage, Term, children
from autosched.workloads.fields import quote
from autosched.workloads.tensor import Tensor

MOST_STAGES = 64
_MOST_AXES = 16
_MOST_STEPS = 2**44


def check_stages(stages: Sequence[Stage], tensors: Mapping[str, Tensor]) -> None:
    if len(stages) > MOST_STAGES:
        raise InputError(f"it has over {MOST_STAGES} stages; split it")
    for name in tensors:
        if not re.fullmatch("[xty][0-9]{1,3}", name):
            raise InputError(
                f"unknown field {quote(name)}; name the inputs x0 and on, the outputs y0 and on, "
                "and the tensors between them t0 and on"
            )
    known = {name: tensor for name, tensor in tensors.items() if name.startswith("x")}
    for stage in stages:
        _check_stage(stage, known)
        for name in stage.results:
            if name in known or tensors[name].shape != stage.shape:
                raise InputError(f"{name} is written twice, is an input, or differs in shape")
            known[name] = tensors[name]
    if unwritten := sorted({"y0", *tensors} - known.keys()):
        raise InputError(f"no stage computes {unwritten[0]}; add one to field 'f'")


def _check_stage(stage: Stage, known: Mapping[str, Tensor]) -> None:
    if len(stage.axes) > _MOST_AXES or stage.steps > _MOST_STEPS:
        raise InputError(f"{stage.name} has over {_MOST_AXES} axes or 2^44 steps; make it smaller")
    for part in stage.parts:
        if isinstance(part, Index) and part.name not in stage.axes:
            axes = ", ".join(stage.axes) or "none"
            raise InputError(f"{stage.name} has no index {quote(part.name)}; it has {axes}")
    for load in stage.loads:
        if load.tensor not in known:
            raise InputError(f"{stage.name} reads {quote(load.tensor)} before it is there")
        if len(load.indices) != (rank := len(known[load.tensor].shape)):
            raise InputError(f"{stage.name} must read {load.tensor} with {rank} indices")
    for load in (load for value in stage.values for load in _unguarded_loads(value)):
        for index, size in zip(load.indices, known[load.tensor].shape, strict=True):
            if form := linear_form(index, stage.axes):
                least, most = index_range(form, stage.axes)
                if least < 0 or most >= size:
                    raise InputError(
                        f"{stage.name} reads {load.tensor} from {least} to {most} on an axis of "
                        f"size {size}; correct the index, or guard it with {GUARD}"
                    )


def _unguarded_loads(term: Term) -> Iterator[Load]:
    if isinstance(term, Load):
        yield term
    is_guard = isinstance(term, Call) and term.function in (GUARD, "select")
    for child in children(term)[: 1 if is_guard else None]:
        yield from _unguarded_loads(child)

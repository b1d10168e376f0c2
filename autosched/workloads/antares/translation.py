"""Turns an Antares expression into a workload, and says which of its tensors is which."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from autosched.errors import InputError
from autosched.workloads.antares.call import read_call
from autosched.workloads.antares.divisions import with_hidden_divisions
from autosched.workloads.antares.statements import read_statement
from autosched.workloads.antares.values import LARGEST_INTEGER
from autosched.workloads.base import Workload
from autosched.workloads.expression.inlining import inlined
from autosched.workloads.expression.terms import GUARD, Load, Partial, Stage, Term, with_children
from autosched.workloads.expression.workload import Expression
from autosched.workloads.fields import quote
from autosched.workloads.matching.operators import matched
from autosched.workloads.tensor import Tensor

MOST_STATEMENTS = 512


@dataclass(frozen=True)
class Translation:
    """Holds a workload. All other names in it are those of the Antares expression."""

    workload: Workload
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    operands: Mapping[str, str]  # The input that each of the workload's operands is.
    results: Sequence[str]  # The workload's output, and then its further ones.
    is_fused: bool  # Whether it has the tensors that NNFusion puts between fused operators.


def translate(text: str) -> Translation:
    call = read_call(text)
    if not 0 < len(call.statements) <= MOST_STATEMENTS:
        raise InputError(f"an expression must have from 1 to {MOST_STATEMENTS} statements")
    tensors = dict(call.inputs)
    stages: list[Stage] = []
    for statement in call.statements:
        try:
            stage, result = read_statement(statement, tensors)
        except InputError as error:
            raise InputError(f"in the statement {quote(statement)}: {error}") from None
        tensors[stage.name] = result
        stages.append(stage)
    outputs = list(dict.fromkeys([*call.extra_outputs, stages[-1].name]))
    for name in outputs:
        if name not in tensors or name in call.inputs:
            raise InputError(f"no statement computes the output {quote(name)}; add one")
    expression, names = _expression(inlined(stages, outputs), tensors, outputs)
    match = matched(expression)
    workload = match.workload
    if isinstance(workload, Expression):
        workload = replace(workload, stages=tuple(map(with_hidden_divisions, workload.stages)))
    operands = (names[name] for name in match.operands)
    return Translation(
        workload=workload,
        inputs=call.inputs,
        outputs={name: tensors[name] for name in outputs},
        operands=dict(zip(workload.operands, operands, strict=True)),
        results=[names[name] for name in match.results],
        is_fused=any(stage.name.startswith("mediate") for stage in stages),
    )


def _expression(
    stages: Sequence[Stage], tensors: Mapping[str, Tensor], outputs: Sequence[str]
) -> tuple[Expression, dict[str, str]]:
    """Returns the expression, and the name that each of its tensors had in Antares."""
    written = [stage.name for stage in stages]
    read = dict.fromkeys(load.tensor for stage in stages for load in stage.loads)
    kinds = {
        "x": [name for name in read if name not in written],
        "t": [name for name in written if name not in outputs],
        "y": outputs,
    }
    ours = {name: f"{kind}{n}" for kind, names in kinds.items() for n, name in enumerate(names)}
    theirs = {new: old for old, new in ours.items()}

    def renamed(term: Term) -> Term:
        if isinstance(term, int) and abs(term) > LARGEST_INTEGER:
            raise InputError("one of its whole numbers does not fit in 64 bits; make it smaller")
        if isinstance(term, Load | Partial):
            term = replace(term, tensor=ours[term.tensor])
        return with_children(term, renamed)

    stages = [replace(s, results=(ours[s.name],), values=(renamed(s.values[0]),)) for s in stages]
    try:
        return Expression({new: tensors[old] for new, old in theirs.items()}, tuple(stages)), theirs
    except InputError as error:
        message = re.sub(r"\b[xty][0-9]+\b", lambda name: theirs.get(name[0], name[0]), str(error))
        raise InputError(message.replace(GUARD, "`when`")) from None

"""Parses one line of a kernel list. A new operator is registered here."""

import re
from collections.abc import Callable
from functools import partial

from autosched.errors import InputError
from autosched.workloads.antares.call import is_antares
from autosched.workloads.antares.translation import translate
from autosched.workloads.attention import Attention, Bfloat16Attention
from autosched.workloads.base import Workload
from autosched.workloads.byte_range import ByteRange
from autosched.workloads.concat import Concat
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.depth_to_space import DepthToSpace
from autosched.workloads.elementwise import Elementwise
from autosched.workloads.expression.workload import Expression
from autosched.workloads.fields import Fields, quote
from autosched.workloads.group_norm import GroupNorm
from autosched.workloads.half_precision import Bfloat16, Float16
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.quantized import Quantized
from autosched.workloads.reduction import Reduction
from autosched.workloads.resize import Resize
from autosched.workloads.row_norm import RowNorm
from autosched.workloads.transposed import Transposed

_IN_FLOAT32 = (
    *(Conv2d, Dense, BatchMatmul, Pool2d, Elementwise, Reduction, Concat, ByteRange),
    *(GroupNorm, Resize, DepthToSpace),
)
# This holds the reader of each line's fields, by the word that the line starts with.
OPERATORS: dict[str, Callable[[Fields], Workload]] = {
    **{operator.line_prefix: operator.from_fields for operator in _IN_FLOAT32},
    **{
        precision.prefix_for(operation): partial(precision.from_fields, operation)
        for precision in (Quantized, Bfloat16, Float16)
        for operation in precision.operations
    },
    **{kind.line_prefix: kind.from_fields for kind in (RowNorm, Attention, Bfloat16Attention)},
    Expression.line_prefix: Expression.from_fields,
}

# Byte order marks from joined files, zero-width spaces from web pages, and DOS's end mark.
_INVISIBLE = str.maketrans("", "", "\ufeff\u200b\u2060\x1a")
_SEPARATOR = re.compile(r"([|+_])")
_FIELD = re.compile(r"(^|\|)[a-z]+\+[0-9]")


def visible(line: str) -> str:
    return line.translate(_INVISIBLE)


def tidy(line: str) -> str:
    """Returns the line in lower case, without its comment or the spaces around its separators."""
    text = visible(line.partition("#")[0]).lower()
    return "".join(part.strip() for part in _SEPARATOR.split(text))


def is_meant_as_kernel(tidied: str) -> bool:
    """Tells a kernel line, however damaged, from a title."""
    has_fields = bool(_FIELD.search(tidied))
    return has_fields or tidied.startswith(("cudnn_", *OPERATORS)) or is_antares(tidied)


def parse_line(line: str) -> Workload:
    if is_antares(line):
        return translate(visible(line)).workload
    prefix, *texts = tidy(line).split("|")
    if prefix not in OPERATORS:
        raise InputError(
            f"unknown operator {quote(prefix)}; a line starts with one of {', '.join(OPERATORS)}, "
            "and a comment with #"
        )
    fields = Fields(texts)
    workload = OPERATORS[prefix](fields)
    if "order" in fields:
        workload = Transposed.from_fields(workload, fields)
    fields.expect_no_more()
    return workload

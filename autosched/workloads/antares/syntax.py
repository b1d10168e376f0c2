"""Parses the Python that an Antares expression is written in, within limits."""

import ast
import warnings

from autosched.errors import InputError
from autosched.workloads.fields import quote

MOST_DEPTH = 100


class MalformedError(InputError):
    """The text is no Antares expression at all, unlike one that autosched cannot serve."""


def parsed(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's hints would not name the file.
            statements = ast.parse(text).body
    except SyntaxError as error:
        if "too many nested" in error.msg:
            raise _too_deep() from None
        rest = (error.text or text)[max(0, (error.offset or 1) - 1) :]
        raise MalformedError(f"cannot read {quote(rest.strip() or text)}: {error.msg}") from None
    except ValueError as error:
        raise MalformedError(f"cannot read {quote(text)}: {error}") from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    level: list[ast.AST] = list(statements)
    for _ in range(MOST_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise _too_deep()
    return statements


def _too_deep() -> InputError:
    return InputError(f"it is nested over {MOST_DEPTH} levels deep; split it into statements")


def unreadable(node: ast.AST, fix: str) -> InputError:
    return InputError(f"it cannot have {quote(ast.unparse(node))}; {fix}")

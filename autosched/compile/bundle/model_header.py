"""Writes `autosched_model.h`, which describes one model as tables that C and C++ both take."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from autosched.devices.host import NEEDED_FLAGS
from autosched.serving.record import Record
from autosched.serving.signature import Axis, Port, Signature, Term

_HEADER = """\
/* Describes the model.so of this bundle. `autosched compile --bundle` wrote it.
 *
{signature}
 */
#ifndef AUTOSCHED_MODEL_H
#define AUTOSCHED_MODEL_H

#include "autosched_description.h"

{tables}

/* Pass its address to autosched_open. */
static const autosched_description autosched_model_description = {{
{fields}
}};

#endif
"""
# A question mark could begin a trigraph.
_ESCAPED_BYTE = re.compile(rb"[^\x20-\x7e]|[\"\\?]")
_UNSAFE_IN_COMMENT = re.compile(r"[^\x20-\x7e]|\\|(?<=\*)/|(?<=/)\*|(?<=\?\?)/")


def model_header(record: Record, runtimes: Sequence[str], checked: range) -> str:
    """Returns the header's text. `checked` holds the offsets that the checksum covers."""
    signature = record.signature
    tables = _Tables(signature)
    inputs = [tables.input(port) for port in signature.inputs]
    outputs = [_braced(_string(port.name), _string(port.dtype)) for port in signature.outputs]
    dimensions = [_braced(_string(name), *ends) for name, ends in signature.dimensions.items()]
    flags = sorted(NEEDED_FLAGS[record.instruction_set].union(record.features))
    fields = {
        "input_count": len(inputs),
        "inputs": tables.add("autosched_input", inputs),
        "output_count": len(outputs),
        "outputs": tables.add("autosched_output", outputs),
        "dimension_count": len(dimensions),
        "dimensions": tables.add("autosched_dimension", dimensions),
        "threads": record.threads,
        "built_for": _string(f"{record.device_name} ({record.instruction_set})"),
        "cpu_flags": tables.add("char* const", [*map(_string, flags), "NULL"]),
        "runtimes": tables.add("char* const", [*map(_string, runtimes), "NULL"]),
        "is_planned": int(record.is_planned),
        "checked_from": checked.start,
        "checked_to": checked.stop,
        "checksum": f"{record.checksum}u",
    }
    lines = str(signature).split("\n")
    return _HEADER.format(
        signature="\n".join(f" *   {_UNSAFE_IN_COMMENT.sub('_', line)}" for line in lines),
        tables="\n".join(tables.definitions),
        fields="\n".join(f"    {value}, /* {name} */" for name, value in fields.items()),
    )


class _Tables:
    """Collects the arrays that the description points to. C++ cannot write them in place."""

    def __init__(self, signature: Signature) -> None:
        self.definitions: list[str] = []
        self._signature = signature
        self._names: dict[tuple[str, str], str] = {}
        bounds = signature.dimensions.items()
        self._small_sizes = {name: min(max(low, 1), high) for name, (low, high) in bounds}

    def add(self, kind: str, entries: Iterable[object]) -> str:
        """Returns the name of an array with these entries."""
        body = "".join(f"    {entry},\n" for entry in entries)
        if not body:
            return "NULL"
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"autosched_table_{len(self._names)}"
            self.definitions.append(f"static const {kind} {name}[] = {{\n{body}}};")
        return self._names[kind, body]

    def input(self, port: Port) -> str:
        shape = port.shape or ()
        small = [self._signature.size_of(axis, self._small_sizes) for axis in shape]
        return _braced(
            _string(port.name),
            _string(port.dtype),
            np.dtype(port.dtype).itemsize,
            len(shape),
            self.add("autosched_axis", map(self._axis, shape)),
            self.add("int64_t", small),
        )

    def _axis(self, axis: Axis) -> str:
        terms = [self._term(term) for term in self._signature.terms_of(axis)]
        text = _string(axis) if isinstance(axis, str) else "NULL"
        return _braced(text, len(terms), self.add("autosched_term", terms))

    def _term(self, term: Term) -> str:
        factor, names = term
        places = map(list(self._signature.dimensions).index, names)
        return _braced(factor, len(names), self.add("int", places))


def _braced(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _string(text: str) -> str:
    # An octal escape ends after three digits, where a hexadecimal one would take in what follows.
    escaped = _ESCAPED_BYTE.sub(lambda match: b"\\%03o" % ord(match[0]), text.encode())
    return f'"{escaped.decode()}"'

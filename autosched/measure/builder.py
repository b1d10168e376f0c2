"""Defines a builder, which turns a program into machine code and needs no device to run it on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from autosched.spaces.program import Program


@dataclass(frozen=True)
class Binary:
    program: Program
    stages: tuple[Any, ...]  # Each stage's machine code, in its back end's own form.


class Builder(Protocol):
    def request(self, programs: Iterable[Program]) -> None:
        """Builds programs side by side, before they are needed. `build` reports any failure."""

    def build(self, program: Program) -> Binary: ...

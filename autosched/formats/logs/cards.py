"""Works out which card a record's target names, if it names any."""

import re
from typing import NamedTuple

from autosched.devices.gpu import Gpu

_ARCH = re.compile(r"sm_[0-9]+|gfx[0-9a-f]+")
_MODEL = re.compile(r"""(?:-model=|-device=|nvidia/)('[^']*'|"[^"]*"|\S+)""")
_WORDS = re.compile(r"[a-z]+|[0-9]+")
_BRANDS = {"nvidia", "geforce", "tesla", "quadro", "amd", "radeon", "instinct", "unknown"}
# After a number, these make it another card.
_SUFFIXES = {"ti", "super", "g", "s"}
_LONGEST_MODEL = 60


class Card(NamedTuple):
    model: str
    arch: str

    def __str__(self) -> str:
        return self.model or self.arch

    def is_named(self) -> bool:
        return bool(self.model or self.arch)

    def could_be(self, gpu: Gpu) -> bool:
        """Tells whether the record may have been timed on that GPU.

        A model settles it. An architecture is only what the kernel was built for.
        """
        if not self.model:
            return self.arch in ("", gpu.arch.rstrip("af") if gpu.capability else gpu.arch)
        logged, named = _words(self.model), _words(gpu.name)
        return set(logged) <= set(named) and _suffixes(logged) == _suffixes(named)


def card_of(target: str) -> Card:
    """Reads `-model`, `-device` or a tag such as nvidia/nvidia-a100, and `-arch` or `-mcpu`."""
    text = target.casefold()
    names = (name.strip("'\"") for name in _MODEL.findall(text))
    model = next((name for name in names if _words(name) and not _ARCH.fullmatch(name)), "")
    arch = _ARCH.search(text)
    return Card(model[:_LONGEST_MODEL], arch[0] if arch else "")


def _words(name: str) -> list[str]:
    return [word for word in _WORDS.findall(name.casefold()) if word not in _BRANDS]


def _suffixes(words: list[str]) -> set[str]:
    return _SUFFIXES.intersection(words)

"""A schedule is plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, order=True)
class Schedule:
    template: str
    version: int
    settings: tuple[tuple[str, int], ...]  # Knobs and their values, sorted by name.

    @classmethod
    def of(cls, template: str, version: int, knobs: Mapping[str, int]) -> "Schedule":
        return cls(template, version, tuple(sorted((k, int(v)) for k, v in knobs.items())))

    @property
    def knobs(self) -> dict[str, int]:
        return dict(self.settings)

    def sameness(self, other: "Schedule") -> float:
        """Returns the share of its knob settings that the other has too."""
        if other.template != self.template:
            return 0.0
        return len(set(self.settings).intersection(other.settings)) / len(self.settings)

    def as_dict(self) -> dict[str, Any]:
        """Returns the arguments of `of`."""
        return {"template": self.template, "version": self.version, "knobs": self.knobs}

"""Holds what the back ends' checks for `doctor` share."""

from collections.abc import Callable, Iterable

from autosched.errors import AutoschedError
from autosched.measure.records import Verdict
from autosched.measure.runner import Runner
from autosched.spaces.space import Space, spaces_among
from autosched.workloads.conv2d import Conv2d

_KERNEL = Conv2d(1, 32, (28, 28), 32, (3, 3), padding=(1, 1, 1, 1))

# Maps each name to a check, which returns what it found or raises an error that names the fix.
Checks = dict[str, Callable[[], str]]


def trial_finals(runner: Runner, templates: Iterable[type[Space]]) -> Verdict:
    """Builds, checks and times one small kernel beside the library."""
    default = spaces_among(templates, _KERNEL, runner.machine)[0].default
    return runner.finals(_KERNEL, [default], seconds=0.3)


def our_time(verdict: Verdict) -> str:
    return f"built and checked {_KERNEL.name}: {verdict.tuned_ms:.3f} ms"


def library_time(verdict: Verdict) -> str:
    if verdict.gaps:
        raise AutoschedError("; ".join(verdict.gaps))
    return f"{verdict.library_ms:.3f} ms in {verdict.library} (measured)"

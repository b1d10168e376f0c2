"""Carries out `autosched model score`."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from autosched.backends.registry import CUDA
from autosched.costmodel.prior import load_prior, shipped_prior_path
from autosched.formats.logs.custom_tasks import parse_custom_task
from autosched.formats.logs.scores import score_log
from autosched.lookup.machines import MachineFlags, resolve_target


def score_records(
    log: Path,
    *,
    device: str,
    model_file: Path | None,
    tasks: Sequence[str],
    db: Path,
    say: Callable[[str], None],
) -> Iterable[tuple[int, float]]:
    """Returns each record's line number and score. With no model file, the shipped one scores."""
    machine = resolve_target(MachineFlags(device=device), db, say, only=CUDA).machine
    prior = load_prior(model_file or shipped_prior_path(CUDA.kind), CUDA.kind)
    return score_log(log, machine, prior, tuple(map(parse_custom_task, tasks)))

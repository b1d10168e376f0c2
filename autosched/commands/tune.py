"""Holds `autosched.tune`, which is the `tune` command in Python."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from autosched.cluster.link import Address
from autosched.commands.tune_request import TuneRequest
from autosched.commands.tune_run import TuneResult, run_request
from autosched.db.connection import db_path
from autosched.devices.precision import Precision, Products
from autosched.lookup.machines import MachineFlags
from autosched.search.settings import Settings, parse_duration


def tune(
    source: str | os.PathLike[str],
    /,
    trials: int = 1000,
    *,
    db: str | os.PathLike[str] | None = None,
    time_budget: str | float | None = None,
    early_stop: bool = True,
    target: str = "cpu",
    threads: int | None = None,
    sampler: str = "costmodel",
    prior: str | os.PathLike[str] = "auto",
    transfer_from: str = "auto",
    seed: int = 0,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    winograd: bool = True,
    tf32: bool = False,
    precision: str = "float32",
    nnfusion: bool = False,
    cache: str = "auto",
    cluster: str | None = None,
    device: str | None = None,
    progress: bool = False,
    retime: bool = False,
) -> TuneResult:
    """Tunes every kernel of a list or an ONNX model, as `autosched tune` does."""
    budget_s = None if time_budget is None else parse_duration(time_budget)
    request = TuneRequest(
        source=Path(source),
        shapes=shapes or {},
        db=db_path(db),
        settings=Settings(
            trials=trials,
            time_budget_s=budget_s,
            early_stop=early_stop,
            sampler=sampler,
            seed=seed,
            nnfusion=nnfusion,
            retime=retime,
        ),
        flags=MachineFlags(
            target=target,
            device=device or None,
            threads=threads,
            precision=Precision(winograd=winograd, tf32=tf32, products=Products.named(precision)),
        ),
        prior=os.fspath(prior),
        transfer_from=transfer_from,
        cache=cache,
        cluster=Address(cluster) if cluster else None,
    )
    return run_request(request, progress=progress)

"""Holds `autosched.tune`, which is the `tune` command in Python."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autosched.cluster.link import Address
from autosched.commands.inputs import Shapes, TvmProgram
from autosched.commands.tune_request import TuneRequest
from autosched.commands.tune_run import TuneResult, run_request
from autosched.db.connection import db_path
from autosched.devices.precision import Precision, Products
from autosched.errors import InputError
from autosched.lookup.machines import MachineFlags
from autosched.search.settings import Settings, parse_duration

if TYPE_CHECKING:
    import numpy as np
    from optuna.samplers import BaseSampler
    from tvm import IRModule
    from tvm.tirx import PrimFunc


def tune(
    source: "str | os.PathLike[str] | PrimFunc | IRModule",
    /,
    trials: int = 1000,
    *,
    db: str | os.PathLike[str] | None = None,
    time_budget: str | float | None = None,
    early_stop: bool = True,
    target: str = "cpu",
    threads: int | None = None,
    sampler: "str | BaseSampler" = "costmodel",
    prior: str | os.PathLike[str] = "auto",
    transfer_from: str = "auto",
    seed: int = 0,
    shapes: Shapes | None = None,
    winograd: bool = True,
    tf32: bool = False,
    precision: str = "float32",
    nnfusion: bool = False,
    cache: str = "auto",
    cluster: str | None = None,
    device: str | None = None,
    progress: bool = False,
    retime: bool = False,
    inputs: "Mapping[str, np.ndarray] | Sequence[np.ndarray] | None" = None,
    templates: bool = True,
) -> TuneResult:
    """Tunes every kernel of a list or an ONNX model as `autosched tune` does, or of a TVM program.

    A PrimFunc's or an IRModule's candidates are checked on `inputs`, if given. Without `templates`,
    its products are tuned in TVM's own spaces too, so that a MetaSchedule database can hold them.
    """
    is_file = isinstance(source, str | os.PathLike)
    if is_file and (inputs is not None or not templates):
        raise InputError("`inputs` and `templates` are for a PrimFunc or an IRModule")
    budget_s = None if time_budget is None else parse_duration(time_budget)
    request = TuneRequest(
        source=Path(source) if is_file else TvmProgram(source, inputs, templates),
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

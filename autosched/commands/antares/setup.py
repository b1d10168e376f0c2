"""Works out which GPU a server is for, and whether it can tune there."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from autosched.backends.registry import CUDA, parse_target
from autosched.cluster.client import ClusterClient
from autosched.cluster.link import Address
from autosched.commands.inputs import Submitted
from autosched.commands.tune_request import TuneRequest
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError, InputError
from autosched.lookup.machines import MachineFlags, resolve_target
from autosched.measure.records import WARM
from autosched.search.settings import AUTO, Settings


@dataclass(frozen=True)
class Setup:
    db: Path
    machine: Machine
    predicts: bool
    tune: TuneRequest | None  # It lacks only kernels and trials, and is None without a GPU.
    most_tensor_bytes: int

    @property
    def description(self) -> str:
        if self.tune:
            return f"Tuning for {self.machine}"
        rest = (
            "the others are predicted and have never run"
            if self.predicts
            else "it declines the others"
        )
        return (
            f"There is no {self.machine} to tune on, so nothing is tuned or timed: "
            f"kernels that {self.db} has are sent, and {rest}"
        )


def resolve_setup(
    flags: MachineFlags,
    db: Path,
    address: Address | None,
    *,
    predicts: bool,
    say: Callable[[str], None],
) -> Setup:
    named = flags.target or CUDA.kind
    backend, ordinal = parse_target(named)
    if not backend.export_constraint:
        raise InputError(
            "serve is for NVIDIA GPUs; for a CPU, put the expressions in a kernel list and tune it"
        )
    # NNFusion passes weights as they are, and Winograd's kernels take them transformed.
    precision = replace(flags.precision, winograd=False, repacking=False)
    flags = replace(flags, target=named, precision=precision)
    if not (address or flags.device or backend.detect(ordinal)):
        raise AutoschedError(
            f"--target {named} needs a GPU, and `autosched doctor --target {named}` says why there "
            "is none. To serve without one, add --device a100 --include-predicted"
        )
    with closing(ClusterClient(address)) if address else nullcontext() as cluster:
        target = resolve_target(flags, db, say, cluster=cluster)
    if not address:
        flags = replace(flags, device=None)
        if not target.is_local:
            return Setup(db, target.machine, predicts, tune=None, most_tensor_bytes=0)
        target = resolve_target(flags, db, say)
    else:  # Another kind of GPU may join the cluster later.
        flags = replace(flags, device=target.machine.device.name)
    tune = TuneRequest(
        source=Submitted(()),
        shapes={},
        db=db,
        settings=Settings(),
        flags=flags,
        prior=AUTO,
        transfer_from=AUTO,
        cache=WARM,
        cluster=address,
    )
    return Setup(db, target.machine, predicts, tune, target.most_tensor_bytes)

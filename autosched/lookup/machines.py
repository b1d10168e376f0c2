"""Works out which machine a command's flags mean."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autosched.backends.base import Backend
from autosched.backends.registry import BACKENDS, CPU, backend_of, parse_target
from autosched.cluster.client import ClusterClient
from autosched.devices.machine import Machine, smallest_machine
from autosched.devices.precision import Precision, Products
from autosched.devices.target import Target
from autosched.errors import InputError
from autosched.lookup.known_devices import machines_in, named_device

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MachineFlags:
    target: str | None = None
    device: str | None = None
    threads: int | None = None
    precision: Precision = field(default_factory=Precision)
    tvm_target: Any = None  # What a user's own TVM pipeline builds for.


def resolve_target(
    flags: MachineFlags,
    db: Path,
    say: Callable[[str], None],
    *,
    only: Backend | None = None,
    cluster: ClusterClient | None = None,
) -> Target:
    """Returns the machine that the flags mean, which with none of them is this one's CPU.

    A command that works on records of one kind of device, and runs nothing, names it in `only`.
    """
    backend, ordinal = parse_target(flags.target or CPU.kind)
    if only and flags.target and backend is not only:
        raise InputError(f"this command is for --target {only.kind}; change or leave out --target")
    if cluster:
        target = cluster.choose(backend, flags.device, flags.threads, say)
    elif flags.device is not None and only:
        target = _recorded(flags.device, only, db, say)
    elif flags.device is not None:
        tuned = machines_in(db)
        here = filter(None, (each.detect(ordinal) for each in BACKENDS.values()))
        device = named_device(flags.device, [*(machine.device for machine in tuned), *here], say)
        if flags.target and device.kind != backend.kind:
            raise InputError(
                f"--device {flags.device} is for --target {device.kind}; change one of the two"
            )
        target = BACKENDS[device.kind].named_target(device, ordinal, flags.threads, tuned)
    elif flags.tvm_target:
        target = _for_tvm(flags.tvm_target, flags.threads, db)
    else:
        target = backend.local_target(ordinal, flags.threads)
    precision = _worthwhile(flags.precision, target.machine)
    return replace(target, machine=target.machine.allowing(precision))


def _worthwhile(precision: Precision, machine: Machine) -> Precision:
    """Returns the precision, but with float32 products where narrower ones would gain nothing."""
    asked, device = precision.products, machine.device
    if asked is Products.FLOAT32 or backend_of(machine).is_faster_in(device, asked):
        return precision
    _log.warning(
        "--precision %s gains nothing on %s (%s), where no kernel multiplies in it faster than in "
        "float32; using float32, which is more accurate (%s)",
        asked,
        device.name,
        device.arch,
        backend_of(machine).precision_rule(device),
    )
    return replace(precision, products=Products.FLOAT32)


def _recorded(name: str, backend: Backend, db: Path, say: Callable[[str], None]) -> Target:
    device = named_device(name, [machine.device for machine in machines_in(db)], say)
    if device.kind != backend.kind:
        raise InputError(
            f"--device {name} is a {device.noun}, and this command is for a "
            f"{backend.device_noun}, as in --device a100"
        )
    return Target(smallest_machine(device))


def _for_tvm(given: Any, threads: int | None, db: Path) -> Target:
    import tvm

    # TVM can complete a plain `cuda` only with a GPU at hand.
    if isinstance(given, str) and given in BACKENDS:
        return Target(BACKENDS[given].machine_for_tvm(None, threads, machines_in(db)))
    target = tvm.target.Target(given)
    by_tvm_kind = {backend.tvm_kind: backend for backend in BACKENDS.values()}
    if target.kind.name not in by_tvm_kind:
        kinds = " and ".join(by_tvm_kind)
        raise InputError(f"cannot apply kernels for {target.kind.name}: the targets are {kinds}")
    return Target(by_tvm_kind[target.kind.name].machine_for_tvm(target, threads, machines_in(db)))

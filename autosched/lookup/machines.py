"""Works out which machine `--target`, `--device` and `--threads` mean."""

import os
from collections.abc import Callable
from pathlib import Path

from autosched.backends.target import detect_gpu, gpu_ordinal, local_target, refuse_threads
from autosched.devices.catalogue import CARDS
from autosched.devices.cpu import Cpu
from autosched.devices.gpu import Gpu
from autosched.devices.host import detect_cpu
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.lookup.known_devices import machines_in, named_device


def machine_to_build_for(
    target: str | None,
    device: str | None,
    threads: int | None,
    db: Path,
    say: Callable[[str], None],
) -> tuple[Machine, bool]:
    """The machine, and whether it is this one, so that the result can be run."""
    ordinal = gpu_ordinal(target or "cpu")
    if device is None:
        return local_target(target or "cpu", threads).machine, True
    tuned, gpu = machines_in(db), detect_gpu(ordinal or 0)
    named = named_device(
        device, [*(m.device for m in tuned), detect_cpu(), *filter(None, [gpu])], say
    )
    if target and isinstance(named, Gpu) != (ordinal is not None):
        raise InputError(f"--device {device} is for --target {named.kind}; change one of the two")
    if isinstance(named, Gpu):
        refuse_threads(threads)
        return Machine(named), gpu is not None and Machine(named).key == Machine(gpu).key
    return _on_cpu(named, threads, tuned)


def gpu_for_arch(arch: str | None, db: Path) -> Machine:
    """This machine's card if it has that architecture, else the DB's, else the catalogue's."""
    usual = [card for card in CARDS if arch and card.arch == arch.rstrip("af")][:1]
    for devices in ([detect_gpu(0)], [machine.device for machine in machines_in(db)], usual):
        cards = [
            d for d in devices if isinstance(d, Gpu) and (arch or d.arch).rstrip("af") == d.arch
        ]
        if len(cards) == 1:
            return Machine(cards[0])
        if cards:
            break
    raise InputError("the target does not tell which GPU is meant; name it, as in device='a100'")


def _on_cpu(cpu: Cpu, threads: int | None, tuned: list[Machine]) -> tuple[Machine, bool]:
    if threads is None:
        counts = [m.threads for m in tuned if m.device.key == cpu.key]
        threads = max(counts, default=1)
    if threads < 1:
        raise InputError(f"cannot use {threads} threads; choose 1 or more")
    host = detect_cpu()
    is_host = cpu.key == host.key and cpu.features <= host.features
    return Machine(cpu, threads), is_host and threads <= len(os.sched_getaffinity(0))

"""Carries out `autosched worker`."""

from collections.abc import Callable, Sequence

from autosched.backends.registry import BACKENDS, parse_target
from autosched.cluster.link import Address
from autosched.cluster.worker import serve
from autosched.errors import AutoschedError


def offer_devices(
    address: Address,
    *,
    targets: Sequence[str],
    name: str | None,
    host: str | None,
    say: Callable[[str], None],
) -> None:
    """Offers these targets to a cluster, or with none every free device of this machine."""
    host = address.listening_host(host)
    present = [kind for kind, backend in BACKENDS.items() if backend.detect(None)]
    offered = {}
    for wanted in targets or present:
        for target in _each_device(wanted):
            backend, ordinal = parse_target(target)
            offered[target] = backend.local_target(ordinal)
    if not offered:
        raise AutoschedError(
            "other work is using every GPU; wait for it to end, or name a GPU to offer "
            "regardless, as in --target cuda:0"
        )
    serve(address, offered, name, host, say)


def _each_device(target: str) -> list[str]:
    backend, ordinal = parse_target(target)
    return backend.free_targets() if ordinal is None and backend.detect(None) else [target]

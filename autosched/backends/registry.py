"""Lists the back ends, and finds a workload's templates. Only this module imports a back end."""

import re
from collections.abc import Callable, Sequence

from autosched.backends.base import Backend
from autosched.backends.cpu.backend import CpuBackend
from autosched.backends.cuda.backend import CudaBackend
from autosched.devices.machine import Machine
from autosched.devices.precision import LOOSEST, Precision
from autosched.errors import InputError
from autosched.spaces.space import Space, spaces_among
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression
from autosched.workloads.stand_ins import has_fixed_sizes, one_of_batch, stand_ins

CPU = CpuBackend()
CUDA = CudaBackend()
BACKENDS: dict[str, Backend] = {backend.kind: backend for backend in (CPU, CUDA)}

SpacesFor = Callable[[Workload, Machine], Sequence[Space]]

_TARGET = re.compile(r"(?P<kind>[a-z]+)(?::(?P<ordinal>[0-9]{1,4}))?")


def backend_of(machine: Machine) -> Backend:
    return BACKENDS[machine.device.kind]


def parse_target(target: str) -> tuple[Backend, int | None]:
    """Returns the back end that `--target` names, and the number of any one device."""
    match = _TARGET.fullmatch(target.strip().lower())
    backend = BACKENDS.get(match["kind"]) if match else None
    if not match or not backend or (match["ordinal"] and not backend.is_numbered):
        raise InputError(
            f"unknown target {target!r}; choose cpu, cuda, or a GPU's number as in cuda:1"
        )
    ordinal = int(match["ordinal"]) if match["ordinal"] else None
    return backend, ordinal


def spaces_for(workload: Workload, machine: Machine) -> list[Space]:
    """Returns the space of each template that serves a workload. The first gives its default."""
    backend = backend_of(machine)
    if spaces := spaces_among(backend.templates, workload, machine):
        return spaces
    problem = f"no template builds {workload.op} {workload.name} for {machine.device.arch}"
    if not workload.is_float32:
        problem += f"; {backend.precision_rule(machine.device)}, so list it in float32"
    elif isinstance(workload, Expression):
        problem += "; expressions in float16 or bfloat16 are for CPUs"
    elif not workload.is_plain:
        problem += f"; blocked layouts need {backend.layout_rule(machine.device)}"
    raise InputError(problem)


def portable_spaces_for(workload: Workload, machine: Machine) -> list[Space]:
    """Returns the spaces whose every schedule meets the back end's constraint on exports."""
    constraint = backend_of(machine).export_constraint
    return constraint.narrowed(spaces_for(workload, machine)) if constraint else []


def is_served(workload: Workload, machine: Machine) -> bool:
    templates = backend_of(machine).templates
    if has_fixed_sizes(workload):
        return bool(spaces_among(templates, workload, machine))
    if not backend_of(machine).serves_ranges:
        return False
    if one := one_of_batch(workload):
        return is_served(one, machine)
    typical = stand_ins(workload)[-1:]  # There is none if it is empty at all the tuned sizes.
    spaces = (space for fixed in typical for space in spaces_among(templates, fixed, machine))
    return any(space.serves_range(workload) for space in spaces)


def current_versions(precision: Precision = LOOSEST) -> dict[str, int]:
    return {
        template.template: template.version
        for backend in BACKENDS.values()
        for template in backend.templates
        if template.is_allowed_by(precision)
    }

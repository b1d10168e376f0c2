"""Works out what the files in this folder record, from today's code."""

import hashlib
import json
from functools import cache
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np

from autosched.backends.cpu import instruction_check
from autosched.backends.cpu.dot_instructions import DOT_INSTRUCTIONS
from autosched.backends.cpu.templates.low_precision.panels import PanelWeights
from autosched.backends.cuda.source import CudaKernel
from autosched.backends.registry import is_served, spaces_for
from autosched.costmodel.feature_sets import feature_set, nest_set_name
from autosched.costmodel.features import featurize
from autosched.graph.extract import extract_kernels
from tests.digests.cases import (
    FP16_WORKLOADS,
    MACHINES,
    MODEL_MACHINES,
    MODELS,
    NARROW_MACHINES,
    NARROW_WORKLOADS,
    WORKLOADS,
)

FOLDER = Path(__file__).parent


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@cache
def spaces_by_template():
    """Returns each template's spaces, by the names of their machine and workload."""
    found = {}
    cases = [
        *product(MACHINES.items(), WORKLOADS),
        *product(NARROW_MACHINES.items(), NARROW_WORKLOADS),
        *product([("a100", MACHINES["a100"])], NARROW_WORKLOADS + FP16_WORKLOADS),
    ]
    for (name, machine), workload in cases:
        for space in spaces_for(workload, machine) if is_served(workload, machine) else []:
            found.setdefault(space.template, {})[f"{name}: {workload.name}"] = space
    return found


def _as_if_every_instruction_passed():
    """Keeps defaults from depending on which instructions this host can check."""
    verdicts = dict.fromkeys(DOT_INSTRUCTIONS, True)
    return mock.patch.object(instruction_check, "verdicts_here", lambda: verdicts)


def _schedules(space):
    return [space.default, *map(space.schedule, space.sample(np.random.default_rng(0), 3))]


def _digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


def _text(code):
    if isinstance(code, CudaKernel):
        return [code.source(), code.grid, code.block, code.sizes, code.barriers]
    return code.lower().script()


def program_digest(space, schedule):
    program = space.program(schedule)
    shapes = {name: tensor.shape for name, tensor in space.workload.operands.items()}
    return _digest(
        {
            "knobs": schedule.knobs,
            "stages": [[s.name, s.reads, s.writes, _text(s.code)] for s in program.stages],
            "layouts": {name: _steps(program.packings[name], shapes[name]) for name in shapes},
            "output": _steps(program.output, space.workload.output_shape),
            "workspace": sorted((name, t.size) for name, t in program.workspace.items()),
            "tolerance": space.tolerance(schedule),
        }
    )


def _steps(layout, shape):
    if isinstance(layout, PanelWeights):
        return [type(layout).__name__, layout.dot.name, layout.depth, layout.tile_columns]
    # Winograd's matrix comes from floating-point powers, whose last bits may vary.
    return [
        [step, values if step == "cast" else np.round(values, 6).tolist()]
        for step, values in layout.steps(shape)
    ]


@_as_if_every_instruction_passed()
def code_digests(template):
    """Returns a digest of each space's knobs, of its default's code and of seeded points'."""
    digests = {}
    for case, space in spaces_by_template()[template].items():
        knobs = _digest({name: values.tolist() for name, values in space.choices.items()})
        programs = [program_digest(space, schedule) for schedule in _schedules(space)]
        digests[case] = " ".join([knobs, *programs])
    return {"version": space.version, "digests": digests}


@_as_if_every_instruction_passed()
def feature_sums(template):
    """Returns a sum of each column over seeded rows. Unlike a digest, it can bear rounding."""
    spaces = list(spaces_by_template()[template].values())
    tables = [featurize(space, space.sample(np.random.default_rng(0), 16)) for space in spaces]
    rows = np.arcsinh(np.concatenate(tables).astype(np.float64))
    sums = np.linspace(1, 2, len(rows)) @ rows
    kind = spaces[0].machine.device.kind
    names = feature_set(nest_set_name(kind) if spaces[0].has_nest_features else kind).names
    return {name: round(total, 4) for name, total in zip(names, sums.tolist(), strict=True)}


def model_lines(model):
    """Returns the kernel list that a model extracts to on each machine."""
    path = MODELS[model]()
    return {
        name: [f"{k.count} {k.workload.line}" for k in extract_kernels(path, {}, MACHINES[name])]
        for name in MODEL_MACHINES
    }

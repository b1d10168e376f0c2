"""Times every point of some subspaces of real kernels, for `samplers` to replay.

Each is a ResNet-50 kernel with a few knobs narrowed. Prefetching is left off, and unrolling on:
the other settings are mostly slow, and would only make random picks look worse.
"""

import argparse
import csv
import gzip
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autosched.backends.cpu.runner import CpuRunner
from autosched.backends.registry import spaces_for
from autosched.devices.cpu import Cpu
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine
from autosched.measure.records import Outcome, Trial, paired_ratio
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.lines import parse_line

DATA = Path(__file__).parent / "data"
# Among thousands of noisy timings the best is a fluke. So the leaders are timed afresh, and then
# their leaders. Each pair gives the points, and the repeats of the whole measurement.
RETIMING = ((200, 2), (40, 6))

_BUILD_BATCH = 16
_WHOLE_SPACE = 10**7  # A sample this large holds every point.


@dataclass(frozen=True)
class Subspace:
    workload: Workload
    threads: int
    narrowed: dict[str, tuple[int, ...]]


SUBSPACES = {
    "3x3-128-at-28": Subspace(
        Conv2d(1, 128, (28, 28), 128, (3, 3), padding=(1, 1, 1, 1)),
        threads=1,
        narrowed={
            "input_block": (1, 8, 16),
            "fuse_unpack": (0,),
            "pixel_span": (1, 64, 256, 784),
            "filter_span": (1, 128),
        },
    ),
    "1x1-256-to-1024-at-14": Subspace(
        Conv2d(1, 256, (14, 14), 1024, (1, 1)),
        threads=2,
        narrowed={
            "input_block": (1, 16),
            "channel_span": (32, 64, 128, 256),
            "flat": (1,),
            "pixel_span": (1, 64, 196),
            "filter_span": (1, 256, 1024),
        },
    ),
    "1x1-64-to-256-at-56": Subspace(
        Conv2d(1, 64, (56, 56), 256, (1, 1)),
        threads=1,
        narrowed={
            "input_block": (1, 8, 16),
            "flat": (1,),
            "pixel_span": (1, 64, 256, 3136),
            "filter_span": (1, 256),
        },
    ),
}


def schedules_of(subspace: Subspace, machine: Machine) -> list[Schedule]:
    space = spaces_for(subspace.workload, machine)[0]
    points = space.sample(np.random.default_rng(0), _WHOLE_SPACE)
    for knob, values in ({"prefetch": (0,), "unroll": (4,)} | subspace.narrowed).items():
        points = points[np.isin(points[:, list(space.choices).index(knob)], values)]
    return [space.schedule(point) for point in points]


def record(name: str, folder: Path) -> None:
    subspace = SUBSPACES[name]
    workload = subspace.workload
    machine = local_machine(subspace.threads)
    schedules = schedules_of(subspace, machine)
    print(f"{name}: timing {len(schedules)} points for {machine}", flush=True)
    ratios: dict[Schedule, float] = {}
    anchors = []
    with CpuRunner(machine) as runner:
        for count, repeats in ((len(schedules), 1), *RETIMING):
            chosen = sorted(ratios, key=ratios.__getitem__)[:count] or schedules
            for first in range(0, len(chosen), _BUILD_BATCH):
                batch = chosen[first : first + _BUILD_BATCH]
                runner.prepare(workload, batch)
                for schedule in batch:
                    best = min(ratios.values(), default=None) if repeats == 1 else None
                    trials = [runner.measure(workload, schedule, best) for _ in range(repeats)]
                    assert all(trial.ratio for trial in trials), trials
                    beside = [ms for trial in trials for ms in trial.anchor_samples_ms]
                    samples = [ms for trial in trials for ms in trial.samples_ms]
                    ratios[schedule] = paired_ratio(samples, beside)
                    anchors += beside
    header = {
        "workload": workload.line,
        "machine": {"device": machine.device.description, "threads": machine.threads},
        "template": schedules[0].template,
        "version": schedules[0].version,
        "anchor_ms": round(float(np.median(anchors)), 4),
    }
    text = io.StringIO()
    print(json.dumps(header), file=text)
    rows = [[*s.knobs.values(), f"{ratio:.4f}"] for s, ratio in sorted(ratios.items())]
    csv.writer(text).writerows([[*schedules[0].knobs, "ratio_to_anchor"], *rows])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.csv.gz").write_bytes(gzip.compress(text.getvalue().encode(), mtime=0))


def load(path: Path) -> tuple[Workload, Machine, list[Trial]]:
    with gzip.open(path, "rt") as file:
        header = json.loads(file.readline())
        anchor_ms = header["anchor_ms"]
        trials = []
        for row in csv.DictReader(file):
            ms = anchor_ms * float(row.pop("ratio_to_anchor"))
            knobs = {knob: int(value) for knob, value in row.items()}
            schedule = Schedule.of(header["template"], header["version"], knobs)
            trials.append(
                Trial(schedule, Outcome.OK, samples_ms=(ms,), anchor_samples_ms=(anchor_ms,))
            )
    cpu = Cpu.from_description(header["machine"]["device"])
    machine = Machine(cpu, header["machine"]["threads"])
    return parse_line(header["workload"]), machine, trials


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SUBSPACES))
    parser.add_argument("--data", type=Path, default=DATA)
    options = parser.parse_args()
    for chosen_name in options.names:
        record(chosen_name, options.data)

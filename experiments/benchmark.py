"""Tunes from an empty DB, and then races autosched with ONNX Runtime, OpenVINO and PyTorch.

`kernels` is ResNet-50's kernel list. Where Winograd's algorithm wins a kernel, a copy of the DB is
tuned on with --no-winograd, and that runs in the race too. The DBs stay in the work folder, so
`--budget 0` only races. It needs the `bench` extra.
"""

import argparse
import json
import re
import shutil
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx

from autosched.backends.cpu.vendor import onnx_model
from autosched.devices.host import core_leaders
from autosched.measure.reference import random_tensors
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.kernel_list import read_kernel_list
from experiments import contenders, raw, zoo
from experiments.common import RESNET50, arguments, fresh_folder, run_command
from experiments.contenders import PEERS, Subject
from experiments.figures.races import NO_WINOGRAD, OURS, TITLES
from experiments.race import ContenderOutput, CoreMissingError, Track, check_answers

KERNELS = "kernels"

_DBS = {OURS: "kernels.db", NO_WINOGRAD: "no-winograd.db"}
_FLAGS = {OURS: [], NO_WINOGRAD: ["--no-winograd"]}
_FAST = re.compile("winograd|matmul.strassen")  # --no-winograd forbids both.
_KERNEL_RACE_S = 1.0


def folder_of(name: str, options: argparse.Namespace) -> Path:
    return Path(options.work, "benchmark", f"{name}-{options.threads}").resolve()


def tune(name: str, options: argparse.Namespace) -> raw.Result:
    """Leaves each variant's DB and library in an emptied folder, and returns what they cost."""
    folder = fresh_folder(folder_of(name, options))
    source = RESNET50 if name == KERNELS else zoo.model_file(name, options.work.resolve())
    tunings: raw.Result = {}
    for variant, budget in ((OURS, options.budget), (NO_WINOGRAD, options.no_winograd_budget)):
        if variant == NO_WINOGRAD:
            if not tunings[OURS]["winograd_kernels"]:
                break
            shutil.copyfile(folder / _DBS[OURS], folder / _DBS[variant])
        flags = ["--threads", options.threads, "--db", _DBS[variant], *_FLAGS[variant]]
        # The shipped prior was trained on these shapes.
        run = run_command(
            folder, "tune", source, "--time-budget", budget, "--prior", "none", *flags
        )
        kernels = run.result["kernels"]
        tunings[variant] = {
            "budget": budget,
            "wall_s": run.wall_s,
            "peak_bytes": run.peak_bytes,
            "trials": run.result["new_trials"],
            "kernels": len(kernels),
            "busy_kernels": sum(kernel["busy"] for kernel in kernels),
            "winograd_kernels": sum(bool(_FAST.search(str(k["schedule"]))) for k in kernels),
        }
        if name != KERNELS:
            library = _library(folder, variant)
            run_command(folder, "compile", source, "-o", library, "--no-check", *flags)
    (folder / "tuning.json").write_text(json.dumps(tunings))
    return tunings


def race_kernels(track: Track, variants: list[str], options: argparse.Namespace) -> list[Any]:
    folder = folder_of(KERNELS, options)
    races = []
    for kernel in read_kernel_list(RESNET50):
        conv = kernel.workload
        assert isinstance(conv, Conv2d)
        tensors = random_tensors(conv)
        onnx.save(onnx_model(conv, tensors), folder / "kernel.onnx")
        subject = Subject(
            name=conv.name,
            onnx_file=folder / "kernel.onnx",
            inputs={"data": tensors["data"]},
            cpus=core_leaders()[: options.threads],
            conv=conv,
            weights=tensors["weights"],
        )
        ours = {}
        for variant in variants:
            db = folder / _DBS[variant]
            build = partial(contenders.tuned_kernel, winograd=variant == OURS)
            ours[variant] = track.enter(variant, build, conv, tensors, db, options.threads)
        race = _race(track, subject, ours, conv.reference(tensors), _KERNEL_RACE_S)
        races.append({"name": conv.name, "count": kernel.count, **race})
    return races


def race_model(
    name: str, track: Track, variants: list[str], options: argparse.Namespace
) -> list[Any]:
    folder = folder_of(name, options)
    path = zoo.model_file(name, options.work)
    subject = Subject(name, path, zoo.inputs_of(name, path), core_leaders()[: options.threads])
    ours = {
        variant: track.enter(variant, contenders.compiled_model, subject, _library(folder, variant))
        for variant in variants
    }
    race = _race(track, subject, ours, contenders.reference_output(subject), options.seconds)
    return [{"name": name, "count": 1, **race}]


def _race(
    track: Track,
    subject: Subject,
    ours: Mapping[str, ContenderOutput],
    expected: np.ndarray,
    seconds: float,
) -> dict[str, Any]:
    peers = {name: track.enter(name, build, subject) for name, build in PEERS.items()}
    outputs = {**ours, **peers}
    race = check_answers(outputs, expected) | track.race(list(outputs), seconds)
    times = ", ".join(f"{name} {median(ms):.3g}" for name, ms in race["ms"].items())
    print(f"{subject.name}, threads={subject.threads}, in ms: {times}", flush=True)
    return race


def _library(folder: Path, variant: str) -> Path:
    return (folder / _DBS[variant]).with_suffix(".so")


def parse_options(description: str | None) -> argparse.Namespace:
    parser = arguments(description)
    parser.add_argument("names", nargs="*", default=list(TITLES))
    parser.add_argument("--budget", default="15m", help="the most tuning for each")
    parser.add_argument("--no-winograd-budget", default="5m", help="the most further tuning")
    parser.add_argument("--seconds", type=float, default=8, help="of racing for each model")
    options = parser.parse_args()
    if unknown := set(options.names) - TITLES.keys():
        parser.error(f"cannot race {', '.join(sorted(unknown))}; choose from {', '.join(TITLES)}")
    return options


def main() -> None:
    options = parse_options(__doc__)
    failures = []
    with Track(options.threads) as track:
        for name in options.names:
            record = folder_of(name, options) / "tuning.json"
            if options.budget != "0":
                tune(name, options)
            elif not record.exists():
                sys.exit(f"{name} has not been tuned in {record.parent}; give it a --budget")
            tunings = json.loads(record.read_text())
            try:
                if name == KERNELS:
                    races = race_kernels(track, list(tunings), options)
                else:
                    races = race_model(name, track, list(tunings), options)
            except CoreMissingError as error:
                failures.append(f"{name} was not saved: {error}, and race it with --budget 0")
                continue
            result = {"name": name, "threads": options.threads, "tuning": tunings, "races": races}
            raw.save(f"benchmark-{name}-{options.threads}", result, ("openvino", "torch"))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

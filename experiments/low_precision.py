"""Tunes INT8 or BF16 models from an empty DB, and races them with ONNX Runtime and OpenVINO.

In INT8, every contender runs the one file that `autosched quantize` wrote. In BF16 they run the
float32 file, and the CPU must have BF16. The DBs stay in the work folder, so `--budget 0` only
compiles and races. It needs the `bench` extra.
"""

import argparse
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from autosched.backends.registry import CPU
from autosched.compile.guard.closeness import norm_error
from autosched.devices.host import core_leaders, detect_cpu
from autosched.devices.precision import Products
from experiments import contenders, raw, zoo
from experiments.common import arguments, fresh_folder, run_command
from experiments.contenders import PEERS, Subject
from experiments.figures.low_precision import INT8, RACED
from experiments.figures.races import NO_WINOGRAD, OURS
from experiments.race import CoreMissingError, Track

_CALIBRATION_SAMPLES = 16
_WRONG = 0.9  # An output with this error has little to do with the right one.


def quantized_file(name: str, work: Path) -> Path:
    source = zoo.model_file(name, work)
    path = source.with_stem(f"{name}_int8")
    if not path.exists():
        seeds = range(1, 1 + _CALIBRATION_SAMPLES)  # The race has the input of seed 0.
        samples = [zoo.inputs_of(name, source, seed) for seed in seeds]
        stacked = {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}
        np.savez(path.with_suffix(".npz"), allow_pickle=False, **stacked)
        run_command(
            path.parent, "quantize", source, "--inputs", path.with_suffix(".npz"), "-o", path
        )
    return path


def tune(source: Path, folder: Path, flags: list[object], budget: str) -> None:
    run = run_command(fresh_folder(folder), "tune", source, "--time-budget", budget, *flags)
    kernels = run.result["kernels"]
    tuning = {
        "budget": budget,
        "wall_s": run.wall_s,
        "trials": run.result["new_trials"],
        "kernels": len(kernels),
        "winograd_kernels": sum("winograd" in str(kernel["schedule"]) for kernel in kernels),
    }
    (folder / "tuning.json").write_text(json.dumps(tuning))


def race(name: str, track: Track, options: argparse.Namespace) -> raw.Result:
    work, precision = options.work.resolve(), options.precision
    float_file = zoo.model_file(name, work)
    source = quantized_file(name, work) if precision == INT8 else float_file
    folder = work / "low-precision" / f"{precision}-{name}-{options.threads}"
    flags = [
        "--threads",
        options.threads,
        *([] if precision == INT8 else ["--precision", precision]),
    ]
    if options.budget != "0":
        tune(source, folder, [*flags, "--prior", "none"], options.budget)
    elif not (folder / "tuning.json").exists():
        sys.exit(f"{name} has not been tuned in {folder}; give it a --budget")
    tuning = json.loads((folder / "tuning.json").read_text())
    variants: dict[str, list[str]] = {OURS: []}
    if tuning["winograd_kernels"]:
        variants[NO_WINOGRAD] = ["--no-winograd"]
    builders = {who: build for who, build in PEERS.items() if "PyTorch" not in who}
    if precision == INT8:
        builders["ONNX Runtime, exact"] = contenders.onnxruntime_without_saturation
    for number, (who, more) in enumerate(variants.items()):
        library = folder / f"model{number}.so"
        run_command(folder, "compile", source, "-o", library, "--no-check", *flags, *more)
        builders[who] = partial(contenders.compiled_model, library=library)

    cpus = core_leaders()[: options.threads]
    subject = Subject(name, source, zoo.inputs_of(name, float_file), cpus)
    expected = contenders.reference_output(replace(subject, onnx_file=float_file))
    outputs = {who: track.enter(who, build, subject) for who, build in builders.items()}
    errors = {
        who: norm_error(given.output.reshape(expected.shape), expected)
        for who, given in outputs.items()
    }
    if not errors[OURS] < _WRONG:
        raise ValueError(f"{OURS} is wrong: its error is {errors[OURS]:.2g}")
    timed = track.race(list(outputs), options.seconds)
    times = ", ".join(f"{who} {median(ms):.3g}" for who, ms in timed["ms"].items())
    print(f"{name}, {precision}, threads={options.threads}, in ms: {times}", flush=True)
    return {
        "name": name,
        "precision": precision,
        "threads": options.threads,
        "features": sorted(detect_cpu().features),
        "tuning": tuning,
        "error": errors,
        **timed,
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--precision", choices=list(RACED), default=INT8)
    parser.add_argument("--budget", default="10m", help="the most tuning for each")
    parser.add_argument("--seconds", type=float, default=15, help="of racing for each model")
    options = parser.parse_args()
    if unknown := set(options.names) - zoo.MODELS.keys():
        parser.error(
            f"cannot race {', '.join(sorted(unknown))}; choose from {', '.join(zoo.MODELS)}"
        )
    if options.precision != INT8 and not CPU.is_faster_in(detect_cpu(), Products.BF16):
        sys.exit("This CPU has no BF16 instruction, so there is nothing to race.")
    failures = []
    with Track(options.threads) as track:
        for name in options.names or RACED[options.precision]:
            try:
                result = race(name, track, options)
            except CoreMissingError as error:
                failures.append(f"{name} was not saved: {error}, and race it with --budget 0")
                continue
            raw.save(f"{options.precision}-{name}-{options.threads}", result, ("openvino",))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

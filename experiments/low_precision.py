"""Tunes INT8 or BF16 models from an empty DB, and races them with ONNX Runtime and OpenVINO.

In INT8, every contender runs the one file that `autosched quantize` wrote. In BF16 they run the
float32 file, and the CPU must have BF16. The DBs stay in the work folder, so `--budget 0` only
compiles and races. It needs the `bench` extra.
"""

import argparse
import json
import sys
from collections.abc import Callable, Mapping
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
from experiments.figures.low_precision import EXACT_ONNXRUNTIME, INT8, RACED, WRONG
from experiments.figures.races import NO_WINOGRAD, OURS
from experiments.race import CoreMissingError, Entry, Track

_CALIBRATION_SEEDS = range(100, 116)  # Errors are measured on other inputs.
_LEAST_ERROR_VALUES = 4000
_TUNING = "tuning.json"

Builder = Callable[[Subject], Entry]


def quantized_file(name: str, work: Path) -> Path:
    source = zoo.model_file(name, work)
    path = source.with_stem(f"{name}_int8")
    if not path.exists():
        samples = [zoo.inputs_of(name, source, seed) for seed in _CALIBRATION_SEEDS]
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
        "strassen_kernels": sum("strassen" in str(kernel["schedule"]) for kernel in kernels),
    }
    (folder / _TUNING).write_text(json.dumps(tuning))


def tuned_builders(source: Path, folder: Path, options: argparse.Namespace) -> dict[str, Builder]:
    """Tunes and compiles the model, and returns what loads each of its libraries."""
    flags = ["--threads", options.threads]
    if options.precision != INT8:
        flags += ["--precision", options.precision]
    if options.budget != "0":
        tune(source, folder, [*flags, "--prior", "none"], options.budget)
    elif not (folder / _TUNING).exists():
        sys.exit(f"{source.stem} has not been tuned in {folder}; give it a --budget")
    variants: dict[str, list[str]] = {OURS: []}
    if json.loads((folder / _TUNING).read_text())["winograd_kernels"]:
        variants[NO_WINOGRAD] = ["--no-winograd"]
    builders: dict[str, Builder] = {}
    for number, (who, more) in enumerate(variants.items()):
        library = folder / f"model{number}.so"
        run_command(folder, "compile", source, "-o", library, "--no-check", *flags, *more)
        builders[who] = partial(contenders.compiled_model, library=library)
    return builders


def errors_from_float(
    track: Track, builders: Mapping[str, Builder], subject: Subject, float_file: Path
) -> dict[str, float]:
    """Returns each contender's error, on as many inputs as it takes to have enough values."""
    expected: list[np.ndarray] = []
    outputs: dict[str, list[np.ndarray]] = {who: [] for who in builders}
    while sum(array.size for array in expected) < _LEAST_ERROR_VALUES:
        given = replace(subject, inputs=zoo.inputs_of(subject.name, float_file, len(expected)))
        expected.append(contenders.reference_output(replace(given, onnx_file=float_file)).ravel())
        for who, build in builders.items():
            outputs[who].append(track.enter(who, build, given).output.ravel())
    right = np.concatenate(expected)
    return {who: norm_error(np.concatenate(arrays), right) for who, arrays in outputs.items()}


def race(name: str, track: Track, options: argparse.Namespace) -> raw.Result:
    work, precision = options.work.resolve(), options.precision
    float_file = zoo.model_file(name, work)
    source = quantized_file(name, work) if precision == INT8 else float_file
    folder = work / "low-precision" / f"{precision}-{name}-{options.threads}"
    builders = tuned_builders(source, folder, options)
    builders |= {who: build for who, build in PEERS.items() if "PyTorch" not in who}
    if precision == INT8:
        builders[EXACT_ONNXRUNTIME] = contenders.onnxruntime_without_saturation
    subject = Subject(name, source, {}, core_leaders()[: options.threads])
    errors = errors_from_float(track, builders, subject, float_file)
    if not errors[OURS] < WRONG:
        raise ValueError(f"{OURS} is wrong: its error is {errors[OURS]:.2g}")
    timed = track.race(list(builders), options.seconds)
    times = ", ".join(f"{who} {median(ms):.3g}" for who, ms in timed["ms"].items())
    print(f"{name}, {precision}, threads={options.threads}, in ms: {times}", flush=True)
    return {
        "name": name,
        "precision": precision,
        "threads": options.threads,
        "features": sorted(detect_cpu().features),
        "tuning": json.loads((folder / _TUNING).read_text()),
        "error": errors,
        **timed,
    }


def cpu_kind(precision: str) -> str:
    """Returns the word that keeps this CPU's results apart from those of other instructions."""
    cpu = detect_cpu()
    has_vnni = any("vnni" in feature for feature in cpu.features)
    return "vnni" if precision == INT8 and has_vnni else cpu.arch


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
            kind = f"{options.precision}-{cpu_kind(options.precision)}"
            raw.save(f"{kind}-{name}-{options.threads}", result, ("openvino",))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

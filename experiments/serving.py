"""Tunes transformers, a decoder and a UNet, and races each library through `load_model`.

The peers are ONNX Runtime and OpenVINO, in float32. A ranged library is raced at sizes that were
not tuned, and at two of those beside a library that was tuned for that size alone. The libraries
stay in the work folder, so `--budget 0` only races. It needs the `bench` extra.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx

from autosched.devices.host import core_leaders
from experiments import contenders, decoding, raw, zoo
from experiments.common import arguments, fresh_folder, run_command
from experiments.contenders import PEERS, Subject
from experiments.figures.serving import FIXED, OURS, PLAIN, TITLES
from experiments.race import CoreMissingError, Track, check_answers

_DECODER = "distilgpt2"
_ENCODER_AXES = {"minilm": ("batch_size", "sequence_length"), "distilbert": ("batch", "length")}
_SIZES = [(1, 3), (1, 16), (1, 50), (1, 128), (1, 512), (2, 64), (4, 200), (8, 12), (8, 256)]
_FIXED_SIZES = [(1, 16), (1, 128)]
_PEERS = {name: build for name, build in PEERS.items() if "PyTorch" not in name}


def _shape_flags(name: str, size: tuple[Any, Any] = ("1..8", "1..512")) -> list[str]:
    shapes = dict(zip(_ENCODER_AXES.get(name, ()), size, strict=False))
    if name == _DECODER:
        shapes = {"length": "1..128", "past": "0..511", "total": "1..512"}
    return [f"--shape={axis}={sizes}" for axis, sizes in shapes.items()]


def _label(size: tuple[int, int]) -> str:
    return "x".join(map(str, size))


def _build(source: Path, folder: Path, stem: str, flags: list[Any], budget: str) -> raw.Result:
    flags = [*flags, "--db", f"{stem}.db"]
    tuning = run_command(folder, "tune", source, "--time-budget", budget, "--prior", "none", *flags)
    compiling = run_command(folder, "compile", source, "-o", f"{stem}.so", "--no-check", *flags)
    return {
        "tune_s": tuning.wall_s,
        "compile_s": compiling.wall_s,
        "compile_peak_bytes": compiling.peak_bytes,
        "size_over_onnx": (folder / f"{stem}.so").stat().st_size / source.stat().st_size,
    }


def build(name: str, folder: Path, options: argparse.Namespace) -> None:
    source = zoo.model_file(name, options.work.resolve())
    threads = ["--threads", options.threads]
    costs = _build(
        source, fresh_folder(folder), "model", [*threads, *_shape_flags(name)], options.budget
    )
    for size in _FIXED_SIZES if name in _ENCODER_AXES else ():
        _build(source, folder, _label(size), [*threads, *_shape_flags(name, size)], options.budget)
    flags = [*threads, *_shape_flags(name), "--db", "model.db", "--no-check", "--no-winograd"]
    run_command(folder, "compile", source, "-o", "plain.so", *flags)
    (folder / "costs.json").write_text(json.dumps({"budget": options.budget, **costs}))


def _tokens(path: Path, size: tuple[int, int]) -> dict[str, np.ndarray]:
    """Returns random tokens, with none of them masked."""
    tokens = np.random.default_rng(0).integers(1000, 30000, size)
    arrays = {"input_ids": tokens, "attention_mask": 0 * tokens + 1, "token_type_ids": 0 * tokens}
    return {entry.name: arrays[entry.name] for entry in onnx.load(path).graph.input}


def race(name: str, folder: Path, track: Track, options: argparse.Namespace) -> list[Any]:
    path = zoo.model_file(name, options.work)
    cpus = core_leaders()[: options.threads]
    library = folder / "model.so"
    if name == _DECODER:
        subject = Subject(name, path, {}, cpus)
        outputs = {peer: track.enter(peer, make, subject) for peer, make in decoding.PEERS.items()}
        outputs[OURS] = track.enter(OURS, decoding.with_library, library)
        tokens = {tuple(each.output) for each in outputs.values()}
        label = f"{decoding.TOKENS} tokens"
        return [_timed(track, label, list(outputs), options) | {"same_tokens": len(tokens) == 1}]
    races = []
    for size in _SIZES if name in _ENCODER_AXES else [None]:
        inputs = _tokens(path, size) if size else zoo.inputs_of(name, path)
        subject = Subject(name, path, inputs, cpus)
        label = _label(size) if size else "fixed"
        outputs = {peer: track.enter(peer, make, subject) for peer, make in _PEERS.items()}
        outputs[OURS] = track.enter(OURS, contenders.loaded_model, subject, library)
        outputs[PLAIN] = track.enter(PLAIN, contenders.loaded_model, subject, folder / "plain.so")
        if size in _FIXED_SIZES:
            fixed = folder / f"{label}.so"
            outputs[FIXED] = track.enter(FIXED, contenders.loaded_model, subject, fixed)
        errors = check_answers(outputs, contenders.reference_output(subject))
        races.append(_timed(track, label, list(outputs), options) | errors)
    return races


def _timed(track: Track, label: str, names: list[str], options: argparse.Namespace) -> raw.Result:
    result = track.race(names, options.seconds)
    times = ", ".join(f"{name} {median(ms):.4g}" for name, ms in result["ms"].items())
    print(f"{label}, threads={options.threads}, in ms: {times}", flush=True)
    return {"size": label, **result}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=list(TITLES))
    parser.add_argument("--budget", default="10m", help="the most tuning for each library")
    parser.add_argument("--seconds", type=float, default=4, help="of racing at each size")
    options = parser.parse_args()
    failures = []
    for name in options.names:
        folder = Path(options.work, "serving", f"{name}-{options.threads}").resolve()
        if options.budget != "0":
            build(name, folder, options)
        costs = json.loads((folder / "costs.json").read_text())
        try:
            with Track(options.threads) as track:
                races = race(name, folder, track, options)
        except CoreMissingError as error:
            failures.append(f"{name} was not saved: {error}, and race it with --budget 0")
            continue
        result = {"name": name, "threads": options.threads, **costs, "races": races}
        raw.save(f"serving-{name}-{options.threads}", result, ["openvino"])
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

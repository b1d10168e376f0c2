"""Tunes, and then times autosched in turns with ONNX Runtime, OpenVINO and PyTorch, in float32.

`kernels` is ResNet-50's kernel list. The machine's FMA peak and bandwidth are timed in the same
rounds. DBs and results stay in the work folder, so `--budget 0` only times.
It needs the `bench` extra.
"""

import argparse
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from autosched.compile.guard import Reference, Running
from autosched.devices.host import local_machine
from autosched.graph.onnx_file import load_model
from autosched.measure.answer import random_tensors
from autosched.measure.executable import aligned_copy, output_buffer
from autosched.measure.library import library_call, onnx_model
from autosched.measure.roofline import limit_timers
from autosched.measure.threads import use_threads
from autosched.measure.timing import Timer, interleave, steady_times, timer_of
from autosched.spaces.program import TOLERANCE
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.kernel_list import read_kernel_list
from experiments import peers, resnet50, zoo
from experiments.benchmark_report import OURS, describe, draw
from experiments.common import RESNET50, arguments, run_command, tuned_call

NAMES = ("kernels", "resnet50", "resnet18", "vgg19", "mobilenet_v2", "minilm", "resnet50_batch8")
_MINILM_SHAPES = {"batch_size": 1, "sequence_length": 128}
# The last contender's threads spin for a while before they sleep.
_SETTLE_S = 0.012


def undisturbed(call: peers.Call) -> Timer:
    timer = timer_of(call)

    def settled(seconds: float) -> np.ndarray:
        time.sleep(_SETTLE_S)
        timer(seconds)
        return timer(seconds)

    return settled


def race(
    calls: Mapping[str, peers.Call], probes: Mapping[str, tuple[Timer, float]], seconds: float
) -> dict[str, Any]:
    timers = {name: undisturbed(call) for name, call in calls.items()}
    rounds = interleave(timers | {name: timer for name, (timer, _) in probes.items()}, seconds, 7)
    limits = {
        name: work / float(np.median(rounds[name])) / 1e6 for name, (_, work) in probes.items()
    }
    return {"ms": steady_times({name: rounds[name] for name in calls}), "limits": limits}


def time_kernels(
    options: argparse.Namespace, probes: Mapping[str, tuple[Timer, float]]
) -> dict[str, Any]:
    threads, rows = options.threads, list[dict[str, Any]]()
    if not (db := options.work / f"resnet50-{threads}" / "kernels.db").exists():
        resnet50.tune_list(options.work, threads)
    for kernel in read_kernel_list(RESNET50):
        conv, tensors = kernel.workload, random_tensors(kernel.workload)
        assert isinstance(conv, Conv2d)
        tensors["data"] = aligned_copy(tensors["data"].ravel()).reshape(tensors["data"].shape)
        data, output = (
            {"data": tensors["data"]},
            output_buffer(conv.output_shape).reshape(conv.output_shape),
        )
        calls = {
            OURS: tuned_call(conv, tensors, db, threads),
            "ONNX Runtime": library_call(conv, tensors, output, threads),
            "OpenVINO": peers.openvino_call(
                onnx_model(conv, tensors).SerializeToString(), data, threads
            ),
            "PyTorch": peers.pytorch_call(
                peers.pytorch_kernel(conv, tensors["weights"]), data, threads
            ),
        }
        calls["ONNX Runtime"]()
        assert np.abs(calls[OURS]() - output).max() <= TOLERANCE * np.abs(output).max()
        rows.append(
            {"name": conv.name, "count": kernel.count, **race(calls, {} if rows else probes, 1.5)}
        )
    totals = {name: sum(row["count"] * row["ms"][name] for row in rows) for name in calls}
    return {"ms": totals, "limits": rows[0]["limits"], "kernels": rows}


def time_model(
    name: str, options: argparse.Namespace, probes: Mapping[str, tuple[Timer, float]]
) -> dict[str, Any]:
    """One DB serves both thread counts, so the second learns from the first.

    A run with one thread also times its library beside that of an earlier run with two.
    """
    path, folder, threads = (
        zoo.model_file(name, options.work),
        options.work / "benchmark" / name,
        options.threads,
    )
    folder.mkdir(parents=True, exist_ok=True)
    flags, tuning = [*zoo.SHAPE_FLAGS.get(name, []), "--threads", threads], {}
    if options.budget != "0":
        # The shipped prior was trained on these shapes.
        run = run_command(
            folder, "tune", path, "--time-budget", options.budget, "--prior", "none", *flags
        )
        tuning = {"tuned_s": run.wall_s, "trials": run.result["new_trials"]}
    run_command(
        folder,
        "compile",
        path,
        "-o",
        library := folder / f"model-{threads}.so",
        "--no-check",
        *flags,
    )
    model = load_model(path, _MINILM_SHAPES if name == "minilm" else {})
    reference = Reference(model, threads)
    ours = Running(tvm.runtime.load_module(str(library)), reference.inputs)
    calls = {
        OURS: ours.run,
        "ONNX Runtime": reference.run,
        "OpenVINO": peers.openvino_call(model.SerializeToString(), reference.inputs, threads),
        "PyTorch": peers.pytorch_call(peers.pytorch_model(name), reference.inputs, threads),
    }
    result = {
        "error": reference.check(ours.run()),
        **tuning,
        **race(calls, probes, options.seconds),
    }
    if threads == 1 and (double := folder / "model-2.so").exists():
        use_threads(2)
        both = {
            "one": ours.run,
            "two": Running(tvm.runtime.load_module(str(double)), reference.inputs).run,
        }
        ms = race(both, {}, options.seconds / 3)["ms"]
        result["two_threads_speedup"] = ms["one"] / ms["two"]
    return result


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--budget", default="15m", help="the most tuning for each model")
    parser.add_argument("--seconds", type=float, default=10, help="of timing for each model")
    options = parser.parse_args()
    use_threads(options.threads)
    probes = limit_timers(local_machine(options.threads))
    (folder := Path(options.work, "benchmark")).mkdir(parents=True, exist_ok=True)
    for name in options.names:
        result = (
            time_kernels(options, probes)
            if name == "kernels"
            else time_model(name, options, probes)
        )
        (folder / f"{name}-{options.threads}.json").write_text(json.dumps(result))
        print(f"{name}, threads={options.threads}: {describe(result)}", flush=True)
    draw(folder, NAMES, local_machine(1).device.name)


if __name__ == "__main__":
    main()

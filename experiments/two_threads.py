"""Tunes CNNs for one thread and for two, and races both libraries. It needs the `zoo` extra.

The same rounds time the FMA peak, and the passing of a cache line between the cores, since a host
moves virtual cores about. The libraries stay in the work folder, so `--budget 0` only races.
"""

import argparse
import ctypes
import subprocess
import sys
import time
from pathlib import Path

from autosched.devices.host import core_leaders
from experiments import contenders, raw, zoo
from experiments.common import fresh_folder, publish, run_command
from experiments.contenders import Subject
from experiments.figures.peaks import HANDOVER, HANDOVERS, THREAD_COUNTS, with_threads
from experiments.race import CoreMissingError, Entry, Track, check_answers


def build(source: Path, folder: Path, budget: str) -> None:
    fresh_folder(folder)
    for threads in THREAD_COUNTS:
        flags = ["--threads", threads]
        run_command(folder, "tune", source, "--time-budget", budget, "--prior", "none", *flags)
        run_command(folder, "compile", source, "-o", f"{threads}.so", "--no-check", *flags)


def handover_probe(folder: Path) -> Entry:
    library = folder / "handover.so"
    source = Path(__file__).with_name("handover.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-pthread", source, "-o", library], check=True)
    hand_over = ctypes.CDLL(str(library)).hand_over
    cpus = core_leaders()[:2]
    return Entry(lambda: hand_over(HANDOVERS, *cpus))


def race(name: str, source: Path, folder: Path, seconds: float) -> raw.Result:
    inputs = zoo.inputs_of(name, source)
    outputs = {}
    with Track(max(THREAD_COUNTS)) as track:
        for threads in THREAD_COUNTS:
            subject = Subject(name, source, inputs, core_leaders()[:threads])
            ours, peer = (with_threads(who, threads) for who in ("autosched", "ONNX Runtime"))
            library = folder / f"{threads}.so"
            outputs[ours] = track.enter(ours, contenders.compiled_model, subject, library)
            outputs[peer] = track.enter(peer, contenders.onnxruntime_at_its_best, subject)
        errors = check_answers(outputs, contenders.reference_output(subject))
        track.enter(HANDOVER, handover_probe, folder)
        return {"name": name, **track.race([*outputs, HANDOVER], seconds), **errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet18", "mobilenet_v2"])
    parser.add_argument("--budget", default="3m", help="the most tuning for each library")
    parser.add_argument("--seconds", type=float, default=30, help="of racing for each model")
    parser.add_argument("--work", type=Path, default=raw.ROOT / "experiments" / "work")
    options = parser.parse_args()
    started = time.time()
    work = options.work.resolve()
    races = []
    for name in options.names:
        source, folder = zoo.model_file(name, work), work / "two-threads" / name
        if options.budget != "0":
            build(source, folder, options.budget)
        try:
            races.append(race(name, source, folder, options.seconds))
        except CoreMissingError as error:
            sys.exit(f"Nothing was saved: {error}, and run this again.")
    publish("two-threads", started, {"races": races}, {})


if __name__ == "__main__":
    main()

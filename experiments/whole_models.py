"""Compiles whole models, and checks each library in plain TVM. It needs the `zoo` extra.

The DB starts empty. With --tune, each model is first tuned for ten minutes at most.
"""

import argparse
import json
import os
import subprocess
import sys
import time

from experiments import plain_tvm, raw, zoo
from experiments.common import BUSY, arguments, fresh_folder, publish, run_command


def compile_and_check(name: str, options: argparse.Namespace) -> raw.Result:
    model = zoo.model_file(name, options.work.resolve())
    folder = fresh_folder(options.work / "models" / f"{name}-{options.threads}")
    flags = [*zoo.SHAPE_FLAGS.get(name, []), "--threads", options.threads]
    if options.tune:
        run_command(folder, "tune", model, "--time-budget", "10m", "--prior", "none", *flags)
    run = run_command(folder, "compile", model, "-o", "model.so", *flags)
    if run.result["busy"]:
        sys.exit(BUSY)
    command = [sys.executable, "-P", plain_tvm.__file__, str(model), str(folder / "model.so")]
    checked = subprocess.check_output(command, env=os.environ | run.result["environment"])
    (folder / "model.so").unlink()
    times = run.result["times"]
    return {
        "model": name,
        "speed": times["library_ms"] / times["compiled_ms"],
        "compile_s": run.wall_s,
        "times": times,
        **json.loads(checked),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=list(zoo.MODELS))
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    started = time.time()
    rows = [compile_and_check(name, options) for name in options.names]
    result = {"threads": options.threads, "tuned": options.tune, "rows": rows}
    publish("whole-models", started, result, {row["model"]: row["speed"] for row in rows})


if __name__ == "__main__":
    main()

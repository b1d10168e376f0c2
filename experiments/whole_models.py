"""Compiles whole models, and checks each library in plain TVM. Needs the `zoo` extra.

The DB starts empty. With --tune, each model is first tuned for ten minutes at most.
"""

import json
import os
import subprocess
import sys

from experiments import plain_tvm, zoo
from experiments.common import arguments, fresh_folder, run_command


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=list(zoo.MODELS))
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    for name in options.names:
        model, kind = zoo.model_file(name, options.work), "tuned" if options.tune else "untuned"
        folder = fresh_folder(options.work / "models" / f"{name}-{options.threads}-{kind}")
        flags = [*zoo.SHAPE_FLAGS.get(name, []), "--threads", options.threads]
        if options.tune:
            run = run_command(
                folder, "tune", model, "--time-budget", "10m", "--prior", "none", *flags
            )
            print(f"{name}: {run.result['new_trials']} trials in {run.wall_s:.0f} s")
        run = run_command(folder, "compile", model, "-o", "model.so", *flags)
        command = [sys.executable, "-P", plain_tvm.__file__, str(model), str(folder / "model.so")]
        environment = os.environ | run.result["environment"]
        plain, times = (
            json.loads(subprocess.check_output(command, env=environment)),
            run.result["times"],
        )
        (folder / "model.so").unlink()
        print(
            f"{name}: {times['compiled_ms']:.2f} ms (kernels {times['kernels_ms']:.2f}, default "
            f"{times['default_ms']:.2f}) beside {times['library_ms']:.2f} ms, "
            f"{times['library_ms'] / times['compiled_ms']:.2f}x; error {plain['error']:.1e}, "
            f"output moves by {plain['moved']:.1e}; compiled in {run.wall_s:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()

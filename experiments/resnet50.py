"""Runs the main command from an empty DB. `benchmark kernels` then times its kernels afresh.

The shipped prior is left out, since it was trained on these shapes.
"""

from pathlib import Path

from experiments.common import RESNET50, arguments, fresh_folder, run_command


def tune_list(work: Path, threads: int) -> None:
    folder = fresh_folder(work / f"resnet50-{threads}")
    run = run_command(
        folder, "tune", RESNET50, "--trials", 1000, "--threads", threads, "--prior", "none"
    )
    trials = run.result["new_trials"]
    print(f"{run.wall_s:.0f} s, {run.peak_bytes / 1e9:.2f} GB at the peak")
    print(f"{trials} trials, {run.wall_s / trials:.3f} s each, start-up and MLflow included")
    print(f"as reported by tune: {run.result['totals']}", flush=True)


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    tune_list(options.work, options.threads)

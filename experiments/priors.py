"""Rebuilds a shipped prior in models/, with `autosched model train`.

The cuda prior learns from the public logs. The cpu prior learns from the DBs that `benchmark`
leaves, and runs it if need be.
"""

import subprocess
import sys

from autosched.costmodel.prior import shipped_prior_path
from experiments import replays
from experiments.common import arguments, fresh_folder, run_command
from experiments.corpus import add_corpus_argument


def main() -> None:
    parser = arguments(__doc__)
    add_corpus_argument(parser)
    parser.add_argument("kind", choices=("cuda", "cpu"))
    options = parser.parse_args()
    work = options.work.resolve()
    folder = fresh_folder(work / f"prior-{options.kind}")
    flags = []
    if options.kind == "cuda":
        flags = ["--db", replays.corpus_db(options).resolve(), "--for", "a100"]
    else:
        if not (work / "benchmark").exists():
            benchmark = [sys.executable, "-m", "experiments.benchmark"]
            for threads in ("2", "1"):
                subprocess.run([*benchmark, "--threads", threads, "--work", str(work)], check=True)
        run_command(folder, "import", *work.glob("benchmark/*/kernels.db"))
    run = run_command(folder, "model", "train", "-o", shipped_prior_path(options.kind), *flags)
    card = {key: value for key, value in run.result.items() if key != "importances"}
    print(f"{run.wall_s:.0f} s, {run.peak_bytes / 1e9:.2f} GB at the peak: {card}")


if __name__ == "__main__":
    main()

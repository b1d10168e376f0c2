"""Tunes SqueezeNet's kernels on this CPU with 16 trials each, with and without the shipped prior.

Those of its shapes that the prior was trained on are left out. Each run starts from an empty DB,
and all the winners are timed afresh in turns, beside a full tune's and the default schedules.
"""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.threads import use_threads
from autosched.commands.inputs import read_kernels
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine
from autosched.lookup.choose import Lookup, open_lookup
from autosched.search.transfer import open_prior
from autosched.workloads.base import Workload
from experiments import zoo
from experiments.common import arguments, fresh_folder, publish, quiet_times, run_command

RUNS = {
    "cold start, 16 trials": ["--trials", "16", "--prior", "none"],
    "shipped prior, 16 trials": ["--trials", "16"],
    "full tune": [],
}


def unknown_kernels(model: Path, machine: Machine) -> dict[Workload, int]:
    """Returns the count of each compute-bound kernel that the prior was not trained on."""
    known = set(open_prior("auto", machine).card["workloads"])
    return {
        kernel.workload: kernel.count
        for kernel in read_kernels(model, {}, machine)
        if not kernel.workload.memory_bound and kernel.workload.base_op.line not in known
    }


def total_ms(
    counts: Mapping[Workload, int], lookups: Mapping[str, Lookup], machine: Machine
) -> dict[str, float]:
    """Times each look-up's schedules in turns, and sums them over the kernels."""
    use_threads(machine.threads)
    totals = dict.fromkeys(lookups, 0.0)
    for workload, count in counts.items():
        harness = CpuHarness(workload, machine)
        timers = {
            name: harness.executable(lookup.choose(workload).schedule).time_stages
            for name, lookup in lookups.items()
        }
        for name, ms in quiet_times(timers, seconds=0.5).items():
            totals[name] += count * ms
    return totals


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    started = time.time()
    machine = local_machine(options.threads)
    folder = fresh_folder(options.work / "cpu-prior")
    counts = unknown_kernels(zoo.model_file("squeezenet", options.work), machine)
    (folder / "list.txt").write_text("".join(f"{w.line}\n" * count for w, count in counts.items()))
    trials = {"default": 0}
    lookups = {"default": Lookup(None, machine)}
    with ExitStack() as opened:
        for number, (name, flags) in enumerate(RUNS.items()):
            db = f"{number}.db"
            common = ["--threads", options.threads, "--seed", options.seed, "--db", db]
            run = run_command(folder, "tune", "list.txt", *common, *flags)
            trials[name] = run.result["new_trials"]
            lookups[name] = opened.enter_context(open_lookup(folder / db, machine))
        totals = total_ms(counts, lookups, machine)
    over_full = {name: ms / totals["full tune"] for name, ms in totals.items()}
    result = {
        "threads": machine.threads,
        "kernels": len(counts),
        "trials": trials,
        "ms": totals,
        "over_full_tune": over_full,
    }
    publish("cpu-prior", started, result, over_full)


if __name__ == "__main__":
    main()

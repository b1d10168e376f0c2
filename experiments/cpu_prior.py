"""Tunes SqueezeNet's kernels on this CPU with 16 trials each, with and without the shipped prior.

Those of its shapes that the prior was trained on are left out. Each run starts from an empty DB,
and all the winners are timed afresh in turns, beside a full tune's and the default schedules.
"""

import time
from contextlib import ExitStack

from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.threads import use_threads
from autosched.commands.inputs import read_kernels
from autosched.devices.host import local_machine
from autosched.lookup.choose import Lookup, open_lookup
from autosched.search.transfer import open_prior
from experiments import zoo
from experiments.common import arguments, fresh_folder, publish, quiet_times, run_command

RUNS = {
    "cold start, 16 trials": ["--trials", "16", "--prior", "none"],
    "shipped prior, 16 trials": ["--trials", "16"],
    "full tune": [],
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options, started = parser.parse_args(), time.time()
    machine, folder = local_machine(options.threads), fresh_folder(options.work / "cpu-prior")
    known = set(open_prior("auto", machine).card["workloads"])
    listed = read_kernels(zoo.model_file("squeezenet", options.work), {}, machine)
    counts = {
        k.workload: k.count
        for k in listed
        if not k.workload.memory_bound and k.workload.base_op.line not in known
    }
    (folder / "list.txt").write_text("".join(f"{w.line}\n" * count for w, count in counts.items()))
    trials, lookups = {"default": 0}, {"default": Lookup(None, machine)}
    with ExitStack() as opened:
        for number, (name, flags) in enumerate(RUNS.items()):
            common = "--threads", options.threads, "--seed", options.seed, "--db", f"{number}.db"
            trials[name] = run_command(folder, "tune", "list.txt", *common, *flags).result[
                "new_trials"
            ]
            lookups[name] = opened.enter_context(open_lookup(folder / f"{number}.db", machine))
        use_threads(machine.threads)
        totals = dict.fromkeys(lookups, 0.0)
        for workload, count in counts.items():
            harness = CpuHarness(workload, machine)
            timers = {
                name: harness.executable(lookup.choose(workload).schedule).time_stages
                for name, lookup in lookups.items()
            }
            for name, ms in quiet_times(timers, 0.5).items():
                totals[name] += count * ms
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

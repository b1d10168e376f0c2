"""Leaves each ResNet-50 kernel out of the DB in turn, and times what look-up gives it instead.

It reads the DB that `benchmark kernels` leaves for the same thread count.
"""

import time
from collections import Counter

from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.threads import use_threads
from autosched.devices.host import local_machine
from autosched.lookup.choose import Lookup, open_lookup
from autosched.workloads.base import Workload
from autosched.workloads.kernel_list import read_kernel_list
from experiments.benchmark import KERNELS, folder_of
from experiments.common import RESNET50, arguments, publish, quiet_times


class _Without(Lookup):
    """Looks up schedules as if one workload had never been tuned."""

    def __init__(self, whole: Lookup, left_out: Workload) -> None:
        super().__init__(whole.store, whole.machine)
        self._left_out = left_out

    def _parsed(self, prefix: str) -> dict[Workload, int]:
        return {w: kernel for w, kernel in super()._parsed(prefix).items() if w != self._left_out}


def main() -> None:
    options = arguments(__doc__).parse_args()
    started = time.time()
    machine = local_machine(options.threads)
    use_threads(machine.threads)
    slowdowns = {}
    sources = Counter[str]()
    with open_lookup(folder_of(KERNELS, options) / "kernels.db", machine) as whole:
        for workload in (kernel.workload for kernel in read_kernel_list(RESNET50)):
            without = _Without(whole, workload)
            choices = {"tuned": whole.choose(workload), "left out": without.choose(workload)}
            harness = CpuHarness(workload, machine)
            timers = {
                name: harness.executable(c.schedule).time_stages for name, c in choices.items()
            }
            times = quiet_times(timers, seconds=0.4)
            slowdowns[workload.name] = times["left out"] / times["tuned"]
            sources[choices["left out"].source.value] += 1
    result = {"threads": machine.threads, "over_tuned": slowdowns, "sources": sources}
    publish("borrowing", started, result, slowdowns)


if __name__ == "__main__":
    main()

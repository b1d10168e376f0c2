"""Leaves each ResNet-50 kernel out of the DB in turn, and times what look-up gives it instead.

It reads the DB that `experiments.resnet50` leaves for the same thread count.
"""

from collections import Counter
from statistics import mean

from autosched.db.lookup import Lookup, open_lookup
from autosched.devices.host import local_machine
from autosched.measure.rig import Rig
from autosched.measure.threads import use_threads
from autosched.measure.timing import interleave, steady_times
from autosched.workloads.base import Workload
from autosched.workloads.kernel_list import read_kernel_list
from experiments.common import RESNET50, arguments


class _Without(Lookup):
    def __init__(self, whole: Lookup, left_out: Workload) -> None:
        super().__init__(whole.store, whole.machine)
        self._left_out = left_out

    def _parsed(self, prefix: str) -> dict[Workload, int]:
        return {w: kernel for w, kernel in super()._parsed(prefix).items() if w != self._left_out}


def main() -> None:
    options = arguments(__doc__).parse_args()
    machine, db = local_machine(options.threads), options.work / f"resnet50-{options.threads}"
    use_threads(machine.threads)
    slowdowns, sources = [], Counter[str]()
    with open_lookup(db / "kernels.db", machine) as whole:
        for workload in (kernel.workload for kernel in read_kernel_list(RESNET50)):
            without = _Without(whole, workload)
            choices = {"tuned": whole.choose(workload), "left out": without.choose(workload)}
            rig = Rig(workload, machine)
            timers = {name: rig.executable(c.schedule).time_stages for name, c in choices.items()}
            times = steady_times(interleave(timers, 0.4))
            slowdowns.append(times["left out"] / times["tuned"])
            sources[choices["left out"].source.value] += 1
    print(f"{mean(slowdowns):.2f}x the tuned time on average, {max(slowdowns):.2f}x at worst")
    print(dict(sources))


if __name__ == "__main__":
    main()

"""Tunes one of `operators` as a user's script would, and prints its result as JSON.

Usage: tune_operator NAME SCALE OPTIONS, where the last is a JSON object of arguments for `tune`.
It may also hold `"packings": false`, which leaves only the sketches that MetaSchedule has too.
"""

import json
import sys
from typing import Any

import autosched
from autosched.backends.cpu.templates.sketches.space import CpuSketches
from autosched.devices.host import local_machine
from autosched.workloads.lines import parse_line
from experiments.operators import prim_func


def forgo_packings() -> None:
    """Puts packings beyond the limits. They keep their numbers, on which the workers rely."""
    fits = CpuSketches._fits

    def fits_unpacked(space: CpuSketches, placement: Any, knobs: Any) -> Any:
        return fits(space, placement, knobs) & (placement.outline.packing is None)

    CpuSketches._fits = fits_unpacked  # type: ignore[assignment, method-assign]


def main() -> None:
    name, scale, options = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
    packings = options.pop("packings", True)
    if not packings:
        forgo_packings()
    (kernel,) = autosched.tune(prim_func(name, scale), **options).kernels
    space = CpuSketches(parse_line(kernel.workload), local_machine(kernel.threads))
    assert kernel.schedule
    sketch = space.design_space.sketches[kernel.schedule["knobs"].get("sketch", 0)]
    assert packings or not sketch.packing
    print(json.dumps(vars(kernel) | {"is_packing": sketch.packing is not None}))


if __name__ == "__main__":
    main()

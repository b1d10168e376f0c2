"""Tunes ResNet-50's kernels on this machine's GPU, and times them afresh beside cuDNN.

It needs the `gpu` extra. The DB in the work folder is kept, so a second run only times.
"""

import math

from autosched.backends.registry import CUDA, parse_target
from autosched.devices.precision import Precision, Products
from autosched.lookup.choose import open_lookup
from autosched.workloads.half_precision import in_precision
from autosched.workloads.kernel_list import read_kernel_list
from experiments.common import RESNET50, arguments, run_command


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--precision", type=Products, default=Products.FLOAT32)
    options = parser.parse_args()
    _, ordinal = parse_target(options.target)
    target = CUDA.local_target(ordinal)
    folder = options.work / "versus-cudnn"
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["--target", options.target, "--trials", options.trials]
    flags += ["--precision", options.precision]
    if options.tf32:
        flags.append("--tf32")
    run = run_command(folder, "tune", RESNET50, *flags)
    print(f"{target.machine}: {run.result['new_trials']} trials in {run.wall_s:.0f} s")
    ours = theirs = by_default = 0.0
    machine = target.machine.allowing(Precision(tf32=options.tf32))
    with open_lookup(folder / "kernels.db", machine) as lookup, CUDA.open_runner(target) as runner:
        for kernel in read_kernel_list(RESNET50):
            workload = in_precision(kernel.workload, options.precision, keeps_tensors=False)
            schedule = lookup.choose(workload).schedule
            verdict = runner.finals(workload, [schedule], seconds=2.0)
            if verdict.library_ms is None:
                raise SystemExit(f"the library was {verdict.library}")
            ours += kernel.count * verdict.tuned_ms
            theirs += kernel.count * verdict.library_ms
            by_default += kernel.count * (verdict.library_default_ms or math.nan)
            print(f"{workload.name}: {verdict.tuned_ms:.4f} ms beside {verdict.library_ms:.4f} ms")
    print(
        f"measured: {ours:.3f} ms beside {theirs:.3f} ms in {verdict.library}, "
        f"{theirs / ours:.2f}x; "
        f"{by_default:.3f} ms in its default precision, {by_default / ours:.2f}x"
    )


if __name__ == "__main__":
    main()

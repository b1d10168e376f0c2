"""Runs the main command from an empty DB, then times its kernels beside ONNX Runtime afresh."""

from pathlib import Path

from matplotlib.figure import Figure

from autosched.measure.executable import output_buffer
from autosched.measure.library import library_call, library_name
from autosched.measure.rig import random_tensors
from autosched.measure.timing import interleave, steady_times, timer_of
from autosched.workloads.kernel_list import read_kernel_list
from experiments.common import RESNET50, arguments, fresh_folder, run_command, tuned_call


def retime(db: Path, threads: int) -> dict[str, tuple[int, float, float]]:
    """Each kernel's count, our milliseconds through `load_kernel`, and the library's."""
    rows = {}
    for kernel in read_kernel_list(RESNET50):
        workload = kernel.workload
        tensors = random_tensors(workload)
        output = output_buffer(workload.output_shape).reshape(workload.output_shape)
        calls = {
            "ours": tuned_call(workload, tensors, db, threads),
            "library": library_call(workload, tensors, output, threads),
        }
        times = steady_times(interleave({n: timer_of(call) for n, call in calls.items()}, 0.7))
        rows[workload.name] = kernel.count, times["ours"], times["library"]
    return rows


def draw(rows: dict[str, tuple[int, float, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 4.2), dpi=100, layout="constrained")
    axes = figure.subplots()
    speeds = [theirs / ours for _, ours, theirs in rows.values()]
    colours = ["tab:blue" if speed >= 1 else "tab:orange" for speed in speeds]
    axes.bar_label(axes.bar(list(rows), speeds, color=colours), fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), list(rows), rotation=50, ha="right", fontsize=8)
    axes.set(title=title, ylabel=f"speed over {library_name()}", xlim=(-0.7, len(rows) - 0.3))
    figure.savefig(path)


def main() -> None:
    options = arguments(__doc__).parse_args()
    folder = fresh_folder(options.work / f"resnet50-{options.threads}")
    run = run_command(folder, "tune", RESNET50, "--trials", 1000, "--threads", options.threads)
    trials, totals = run.result["new_trials"], run.result["totals"]
    print(f"{run.wall_s:.0f} s, {run.peak_bytes / 1e9:.2f} GB at the peak")
    print(f"{trials} trials, {run.wall_s / trials:.3f} s each, start-up and MLflow included")
    print(f"as reported by tune: {totals}")

    rows = retime(folder / "kernels.db", options.threads)
    ours = sum(count * time for count, time, _ in rows.values())
    theirs = sum(count * time for count, _, time in rows.values())
    speeds = sorted(library / time for _, time, library in rows.values())
    print(f"timed afresh: {ours:.1f} ms beside {theirs:.1f} ms, {theirs / ours:.3f}x")
    print(
        f"kernels from {speeds[0]:.2f}x to {speeds[-1]:.2f}x; {sum(s < 1 for s in speeds)} below 1x"
    )
    title = f"ResNet-50's convolutions, threads={options.threads}: {theirs / ours:.2f}x in total"
    draw(rows, f"{title} (measured)", folder / "speed.png")


if __name__ == "__main__":
    main()

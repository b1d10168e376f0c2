"""Writes the table that `profile` prints."""

from rich.console import Console

from autosched.backends.registry import backend_of
from autosched.compile.compilation import ModelProfile
from autosched.devices.machine import Machine
from autosched.report.coverage import generic_total
from autosched.report.tables import new_table
from autosched.report.text import milliseconds


def print_profile(profile: ModelProfile, machine: Machine, console: Console) -> None:
    table = new_table(
        ["kernel", "source", "template", "bound by"],
        ["count", "share", "in model", "tuned", "limit", "of limit"],
    )
    for kernel in sorted(profile.kernels, key=lambda kernel: -kernel.count * kernel.model_ms):
        schedule = kernel.schedule or {"template": "-", "knobs": {}}
        template = schedule["template"].split(".")[-1]
        output_tile = schedule["knobs"].get("output_tile", "")
        of_limit = "-"
        if kernel.limit_ms and kernel.model_ms:
            of_limit = f"{kernel.limit_ms / kernel.model_ms:.0%}"
        table.add_row(
            kernel.name,
            kernel.source,
            f"{template}{output_tile}",
            kernel.bound or "-",
            str(kernel.count),
            f"{kernel.count * kernel.model_ms / profile.kernels_ms:.1%}",
            *map(milliseconds, (kernel.model_ms, kernel.tuned_ms, kernel.limit_ms)),
            of_limit,
        )
    console.print(table)
    limits = profile.limits
    least_ms = sum(k.count * (k.limit_ms or 0) for k in profile.kernels)
    for sentence in (
        "Times are in ms for one call. `in model` was measured now, "
        "and `tuned` when the kernel was tuned.",
        f"The model takes {profile.model_ms:.3f} ms, its kernels {profile.kernels_ms:.3f} ms, "
        f"and their limits {least_ms:.3f} ms.",
        f"The limits follow from {limits.gflops:.0f} GFLOPS, "
        f"{limits.memory_gb_per_s:.0f} GB/s from memory and "
        f"{limits.cache_gb_per_s:.0f} GB/s from the last cache "
        f"({'as specified' if machine.device.stated_limits else 'measured'}).",
    ):
        console.print(sentence, soft_wrap=True)
    if any(kernel.name.startswith(("int8", "bf16", "fp16")) for kernel in profile.kernels):
        note = "Below float32, that peak is multiplied by what each kernel's instruction gains."
        console.print(note, soft_wrap=True)
    if generic_ms := sum(k.count * k.model_ms for k in profile.kernels if k.schedule is None):
        console.print(generic_total(generic_ms, profile.kernels_ms), soft_wrap=True)
    if note := backend_of(machine).profile_note:
        console.print(note, soft_wrap=True)

"""Words the warnings of a compile, and offers only the remedies that would help."""

from collections.abc import Iterator, Sequence

from autosched.compilation import Compilation, KernelCoverage
from autosched.compile.coverage import shortfall
from autosched.devices.machine import Machine
from autosched.results import NEGLIGIBLE_SHARE

_LARGE_SHARE = 0.1
_MOST_NAMED = 3


def tuning_advice(kernels: Sequence[KernelCoverage], machine: Machine, command: str) -> str | None:
    problem = shortfall(kernels)
    return problem and f"{problem} To tune them for {machine}, run: {command}"


def compile_warnings(
    result: Compilation, looked_up: Sequence[KernelCoverage], machine: Machine, tune_command: str
) -> Iterator[str]:
    """`looked_up` are the kernels as the DB serves them, whichever build was kept."""
    advice = tuning_advice(looked_up, machine, tune_command)
    if advice and _untuned_share(result, looked_up) >= NEGLIGIBLE_SHARE:
        yield advice
    yield from _doubtful_records(looked_up, tune_command)
    if result.kept == "default":
        yield "the default schedules measured faster on this model, and were kept"
    if result.generic_share is not None and result.generic_share >= _LARGE_SHARE:
        generic = [kernel for kernel in result.kernels if kernel.is_generic]
        slowest = sorted(generic, key=lambda kernel: -(kernel.share or 0))[:_MOST_NAMED]
        names = ", ".join(f"{k.name.removesuffix(' (generic)')} {k.share:.0%}" for k in slowest)
        yield (
            f"{result.generic_share:.0%} of the time is in generic kernels ({names}). "
            "No template serves them, so tuning cannot make them faster"
        )
    if result.busy:
        yield (
            "other work was using the cores, so these times may be off and were not stored; "
            "compile again on an idle machine"
        )
    if result.times:
        remedy = "real inputs" if result.check.inputs == "random" else "other inputs"
        for gap in result.check.not_checked:
            yield f"not checked: {gap}. --inputs takes {remedy}"


def _untuned_share(result: Compilation, looked_up: Sequence[KernelCoverage]) -> float:
    untuned = {k.workload for k in looked_up if k.tunable and k.source != "tuned"}
    return sum(kernel.share or 0 for kernel in result.kernels if kernel.workload in untuned)


def _doubtful_records(kernels: Sequence[KernelCoverage], tune_command: str) -> Iterator[str]:
    if versions := [kernel.other_tvm for kernel in kernels if kernel.other_tvm]:
        named = " or ".join(sorted(set(versions)))
        yield (
            f"{len(versions)} of the kernels were tuned with TVM {named}. "
            f"To time them again, run: {tune_command} --retime"
        )
    if busy := sum(kernel.busy for kernel in kernels):
        yield (
            f"{busy} of the kernels were tuned on a busy machine. "
            f"To time them again, run: {tune_command}"
        )

"""Words the warnings of a compile, and offers only the remedies that would help."""

from collections.abc import Iterator, Sequence

from autosched.backends.models import ModelBuilder
from autosched.compile.compilation import Compilation, KernelCoverage
from autosched.compile.coverage import cover, shortfall
from autosched.compile.rewrite import Rewritten
from autosched.devices.machine import Machine
from autosched.lookup.choose import Source
from autosched.measure.records import NEGLIGIBLE_SHARE

_LARGE_SHARE = 0.1
_MOST_NAMED = 3


def tuning_advice(kernels: Sequence[KernelCoverage], machine: Machine, command: str) -> str | None:
    problem = shortfall(kernels)
    return problem and f"{problem} To tune them for {machine}, run: {command}"


def compile_warnings(
    result: Compilation, chosen: Rewritten, builder: ModelBuilder, tune_command: str
) -> Iterator[str]:
    """Yields each warning of a compile.

    `chosen` has the schedules that were looked up, whichever build was kept.
    """
    looked_up = cover(chosen)
    untuned = {k.workload for k in looked_up if k.tunable and k.source != "tuned"}
    untuned_share = sum(k.share or 0 for k in result.kernels if k.workload in untuned)
    if result.generic_share is None:
        generic_share = _predicted_generic_share(chosen, builder)
        untuned_share *= 1 - generic_share
        amount = f"a predicted {generic_share:.0%}"
    else:
        generic_share = result.generic_share
        amount = f"{generic_share:.0%}"

    advice = tuning_advice(looked_up, builder.machine, tune_command)
    if advice and untuned_share >= NEGLIGIBLE_SHARE:
        yield advice
    yield from _doubtful_records(looked_up, tune_command)
    if result.kept == "default":
        yield "the default schedules measured faster on this model, and were kept"
    if generic_share >= _LARGE_SHARE:
        generic = [kernel for kernel in result.kernels if kernel.is_generic]
        yield (
            f"{amount} of the time is in generic kernels ({_slowest(generic)}). "
            "They cannot be tuned, since each is small, is no index expression, "
            "or has a range that no template serves"
        )
    if fallbacks := result.float_fallbacks:
        share = sum(kernel.share or 0 for kernel in fallbacks)
        yield (
            f"{sum(kernel.count for kernel in fallbacks)} of this {result.precision} model's "
            f"products run in float32, with {share:.0%} of the time: {_slowest(fallbacks)}"
        )
    yield from _unproven_instructions(chosen)
    if result.busy:
        yield (
            "other work was using the cores, so these times may be off and settle nothing; "
            "compile again on an idle machine"
        )
    if result.times:
        remedy = "real inputs" if result.check.inputs == "random" else "other inputs"
        for gap in result.check.not_checked:
            yield f"not checked: {gap}. --inputs takes {remedy}"
    yield from builder.caveats()


def _predicted_generic_share(rewritten: Rewritten, builder: ModelBuilder) -> float:
    """Returns the share of the time that the arithmetic of the generic kernels needs."""
    generic = sum(
        calls * builder.generic_cycles(rewritten.module[name])
        for name, calls in rewritten.generic.items()
    )
    served = sum(n * rewritten.choices[w].estimated_cycles for w, n in rewritten.counts.items())
    return generic / (generic + served) if generic else 0.0


def _unproven_instructions(chosen: Rewritten) -> Iterator[str]:
    untuned = (choice for choice in chosen.choices.values() if choice.source is Source.DEFAULT)
    if names := sorted({name for choice in untuned for name in choice.space.withheld}):
        yield (
            f"untuned kernels do without {', '.join(names)}, which cannot be checked on this "
            "machine; tune or compile on that one to use them"
        )


def _slowest(kernels: Sequence[KernelCoverage]) -> str:
    ordered = sorted(kernels, key=lambda kernel: -(kernel.share or 0))
    names = [kernel.name.removesuffix(" (generic)") for kernel in ordered]
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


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

"""Says where each kernel's schedule came from, and how much of the time it takes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from autosched.compile.compilation import KernelCoverage
from autosched.compile.rewrite import Rewritten
from autosched.errors import AutoschedError
from autosched.graph.generic import is_named_as_product
from autosched.lookup.choose import Source


def cover(
    rewritten: Rewritten, function_ms: Mapping[str, float] | None = None
) -> list[KernelCoverage]:
    """Returns an entry for each distinct kernel.

    With no measured times, the shares come from the analytical estimate.
    """
    cycles = {w: n * rewritten.choices[w].estimated_cycles for w, n in rewritten.counts.items()}
    all_cycles = sum(cycles.values())
    times = defaultdict[object, float](float)
    for name, ms in (function_ms or {}).items():
        times[rewritten.owners.get(name, name)] += ms
    all_ms = sum(times.values())
    entries = []
    for workload, choice in rewritten.choices.items():
        predicted = cycles[workload] / all_cycles
        entries.append(
            KernelCoverage(
                workload=workload.line,
                name=workload.name,
                count=rewritten.counts[workload],
                source=choice.source.value,
                tunable=workload in rewritten.tunable,
                share=times[workload] / all_ms if all_ms else predicted,
                time_ms=times[workload] if all_ms else None,
                record=choice.source_workload.line if choice.source_workload else None,
                schedule=choice.schedule.as_dict(),
                other_tvm=choice.other_tvm,
                busy=choice.busy,
                precision=workload.precision,
                is_product=not workload.memory_bound,
                is_smaller_stand_in=workload in rewritten.smaller_stand_ins,
            )
        )
    for name, count in rewritten.generic.items():
        label = f"{name} (generic)"
        entries.append(
            KernelCoverage(
                workload=label,
                name=label,
                count=count,
                source=Source.DEFAULT.value,
                tunable=False,
                share=times[name] / all_ms if all_ms else None,
                time_ms=times[name] if all_ms else None,
                is_product=is_named_as_product(name),
            )
        )
    return entries


def shortfall(entries: Sequence[KernelCoverage]) -> str | None:
    """Says how many tunable kernels are not tuned, if any."""
    tunable = [entry for entry in entries if entry.tunable]
    others = Counter(entry.source for entry in tunable if entry.source != Source.TUNED)
    if not others:
        return None
    kinds = ", ".join(f"{count} {source}" for source, count in sorted(others.items()))
    stale = " Stale records are of an older template version." if Source.STALE in others else ""
    return f"{others.total()} of {len(tunable)} tunable kernels are not tuned ({kinds}).{stale}"


class NotTunedError(AutoschedError):
    def __init__(self, message: str, kernels: Sequence[KernelCoverage] = ()) -> None:
        super().__init__(message)
        self.kernels = kernels

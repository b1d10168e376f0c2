"""Says what a reader must know before trusting a kernel's figures, alike in every report."""

from collections.abc import Sequence

from autosched.db.summary import KernelResult
from autosched.measure.records import Status, StopReason
from autosched.system.versions import installed_tvm

_CUT_SHORT = {StopReason.TRIALS: "--trials", StopReason.TIME: "--time-budget"}


def caveats(kernel: KernelResult) -> list[str]:
    """Returns a few words for each, to stand beside the kernel's name."""
    words = []
    if search := _search_caveat(kernel):
        words.append(search)
    if kernel.busy:
        words.append("busy")
    if kernel.other_tvm:
        words.append(f"TVM {kernel.other_tvm}")
    return words


def _search_caveat(kernel: KernelResult) -> str | None:
    if kernel.converged or kernel.status is Status.IMPORTED:
        return None
    if kernel.stop_reason is StopReason.UNREACHED:
        return "not reached"
    if kernel.stop_reason is StopReason.NEGLIGIBLE:
        return "too small to matter"
    if kernel.trials == 1:
        return "1 trial"
    if kernel.stop_reason in _CUT_SHORT:
        return "not converged" if kernel.trials else "not searched"
    return None


def caveat_sentences(kernels: Sequence[KernelResult]) -> list[str]:
    """Returns what the caveats of these kernels mean, each with its remedy."""
    sentences = []

    def some(count: int) -> str:
        return f"{count} of {len(kernels)} kernels"

    if short := [kernel for kernel in kernels if kernel.stop_reason in _CUT_SHORT]:
        single = sum(kernel.trials == 1 for kernel in short)
        barely = f", {single} of them after only one trial" if single else ""
        limits = sorted({_CUT_SHORT[k.stop_reason] for k in short if k.stop_reason})
        sentences.append(
            f"The search of {some(len(short))} ended before it converged{barely}. "
            f"Raise {' or '.join(limits)} to search on."
        )
    if unreached := sum(kernel.stop_reason is StopReason.UNREACHED for kernel in kernels):
        sentences.append(
            f"The search did not reach {some(unreached)}. Tune again to go on with them."
        )
    if busy := sum(kernel.busy for kernel in kernels):
        sentences.append(
            f"The machine was busy during the finals of {some(busy)}, so their times are "
            "provisional, and whether the library is faster on them is not known. "
            "Tune again on an idle machine to settle them."
        )
    if versions := [kernel.other_tvm for kernel in kernels if kernel.other_tvm]:
        sentences.append(
            f"TVM {' or '.join(sorted(set(versions)))} timed {some(len(versions))}, and TVM "
            f"{installed_tvm()} is installed. `autosched tune INPUT --retime` times them again."
        )
    return sentences

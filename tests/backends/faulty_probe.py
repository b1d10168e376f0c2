"""Runs as the instruction probe, with a fault planted in some rows, and a noisy library."""

import signal
import sys

sys.modules["torch"] = None  # As in the probe itself, which comes to it too late here.

from tvm import tirx  # noqa: E402

from autosched.backends.cpu import instruction_probe, microkernel  # noqa: E402

real_dot_product = microkernel.dot_product


def dot_product(code, dot, broadcast, vector, sums):
    print("7 stray words", end="")
    if dot.name == "pmaddwd":
        return real_dot_product(code, dot, broadcast, broadcast, sums)
    if dot.name == "pmaddwd on byte weights":
        code.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.trap")))
    if dot.name == "fma":
        # It only brings forward a limit that the probe has set.
        signal.setitimer(signal.ITIMER_PROF, signal.getitimer(signal.ITIMER_PROF)[0] / 100)
        while True:
            pass
    return real_dot_product(code, dot, broadcast, vector, sums)


if __name__ == "__main__":
    microkernel.dot_product = dot_product
    instruction_probe.main()

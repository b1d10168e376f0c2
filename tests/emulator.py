"""Runs the text of a CUDA kernel on the CPU. emulator.h is the other half.

Shared memory and outputs start as NaN. A read or write outside a tensor or an array, or a
misaligned vector, ends the process that runs the kernel, which is a fork of this one.
"""

import ctypes
import mmap
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from autosched.backends.cuda.tvm_text import without_macros

_HEADER = Path(__file__).with_suffix(".h")
_DEFINITION = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\(\d+\)\s*)?(\w+)\s*\(([^)]*)\)")
_SHARED = re.compile(r"__shared__ (__align__\(16\) |alignas\(\d+\) )?([\w ]+) (\w+)\[(\d+)\];")
_WORDS = {"double": 2, "int64_t": 2}  # Any other type gets one for each element.
_ASSEMBLY = re.compile(r'asm\("(mma|cvt)\.[^"]*" : (.*)\);')
_CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
_SHARED_LIBRARY = ["-shared", "-fPIC", "-fno-exceptions"]
_GUARD_BYTES = 2**20


class KernelFaultError(Exception):
    pass


class Emulated:
    def __init__(self, source, optimize=False):
        if "typedef long long int64_t" in source:  # TVM wrote it, after a preamble for NVRTC.
            source = without_macros(source[source.rindex('extern "C" __global__') :])
        (name, parameters), used = _DEFINITION.search(source).groups(), 0

        def place(match):
            # With no promise of alignment, an array gets the worst that block fusion can give it.
            nonlocal used
            start = -(-used // 4) * 4 + (0 if match[1] else 1)
            _, kind, array, size = match.groups()
            used = start + int(size) * _WORDS.get(kind, 1)
            return f"auto& {array} = *({kind} (*)[{size}])(emulator::shared + {start});"

        def instruction(match):
            operands = re.sub(r'"[+=]?[rf]"', "", match[2]).replace(" : ", ", ")
            return f"emulator::{match[1]}({operands});"

        source = _ASSEMBLY.sub(instruction, source)
        arguments = ", ".join(f"a[{number}]" for number in range(parameters.count(",") + 1))
        text = f'#include "{_HEADER}"\n{_SHARED.sub(place, source)}\n'
        text += f"static_assert({used} <= emulator::SHARED_FLOATS);\n"
        text += f"static void emulator::call_kernel(Argument* a) {{ {name}({arguments}); }}\n"
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/kernel.so"
            flags = ["-O2" if optimize else "-O0", "-fno-strict-aliasing", "-w", *_CHECKS]
            # g++ would spend a third of the time on linking C++'s library, which nothing here uses.
            command = ["gcc", *flags, *_SHARED_LIBRARY, "-x", "c++", "-", "-lm", "-o", library]
            subprocess.run(command, input=text.encode(), check=True)
            self._launch = ctypes.CDLL(library).launch
        self._launch.restype = ctypes.c_long

    def launch(self, grid, block, pointers, backwards=False):
        """Runs in this process. Returns the barriers that each thread passed, or -1 if unequal."""
        sizes = (ctypes.c_uint * 6)(*grid, *block)
        return self._launch(sizes, (ctypes.c_void_p * len(pointers))(*pointers), backwards)

    def run(self, grid, block, tensors, backwards=False):
        """Returns each argument as it is afterwards, and the barriers that each thread passed."""
        buffers, count = (
            [_fenced(tensor) for tensor in tensors],
            _fenced(np.zeros(1, np.int64)),
        )
        if (child := os.fork()) == 0:
            for fault in (signal.SIGSEGV, signal.SIGILL, signal.SIGTRAP):
                signal.signal(fault, signal.SIG_DFL)
            count[0] = self.launch(grid, block, [b.ctypes.data for b in buffers], backwards)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            raise KernelFaultError(signal.strsignal(-status))
        if count[0] < 0:
            raise KernelFaultError("the threads of a block passed different barriers")
        return buffers, int(count[0])


def _fenced(tensor):
    """Returns a copy that the fork shares, between pages that cannot be touched."""
    size = -(-tensor.nbytes // 16) * 16
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + 2 * _GUARD_BYTES), np.uint8)
    whole[_GUARD_BYTES : _GUARD_BYTES + pages] = 0xFF  # NaN
    for start in (0, _GUARD_BYTES + pages):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + start), _GUARD_BYTES, 0)
    copy = whole[_GUARD_BYTES + pages - size :][: tensor.nbytes].view(tensor.dtype)
    copy[:] = tensor.reshape(-1)
    return copy


def unwritten(size, dtype):
    """Returns an array with every bit set, which for floats is NaN."""
    return np.full(size * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype)


def run_program(program, workload, tensors, backwards=False):
    return run_outputs(program, workload, tensors, backwards)["output"]


def run_outputs(program, workload, tensors, backwards=False):
    """Returns each result, and fails unless each kernel passes the barriers that it declares."""
    buffers = {name: program.packings[name].pack(t) for name, t in tensors.items()}
    written = {"output": workload.output, **program.workspace}
    buffers |= {name: unwritten(t.size, t.dtype.name) for name, t in written.items()}
    for stage in program.stages:
        kernel, names = stage.code, stage.reads + stage.writes
        arguments = [buffers[name] for name in names]
        assert tuple(argument.size for argument in arguments) == kernel.sizes
        after, barriers = Emulated(kernel.source()).run(
            kernel.grid, kernel.block, arguments, backwards
        )
        assert barriers == kernel.barriers
        buffers |= dict(zip(names, after, strict=True))
    outputs = {"output": workload.output, **workload.further_outputs}
    return {name: np.array(buffers[name]).reshape(t.shape) for name, t in outputs.items()}

"""Runs the text of a CUDA kernel on the CPU. emulator.h is the other half.

Shared memory and outputs start as NaN. A read or write outside a tensor or an array, or a
misaligned vector, ends the process that runs the kernel, which is a fork of this one.
An asynchronous copy lands only at its wait, and the PTX that uses shared memory counts its bank
conflicts.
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
_DEFINITION = re.compile(
    r"__global__\s+void\s+(?:__launch_bounds__\([\d, ]+\)\s*)?(\w+)\s*\(([^)]*)\)"
)
_SHARED = re.compile(r"__shared__ (__align__\(16\) |alignas\(\d+\) )?([\w ]+) (\w+)\[(\d+)\];")
_ITEMSIZES = {"double": 8, "int64_t": 8, "unsigned char": 1}  # Any other type gets four.
_DYNAMIC = re.compile(r"extern __shared__ __align__\(\d+\) [\w ]+ (\w+)\[\];")
_ASSEMBLY = re.compile(r'asm(?: volatile)?\("([\w.:]+)([^"]*);" (:.*?)\);')
_OPERAND = re.compile(r'"[+=]?[rfhl]"\((.*?)\)(?=, "| :|$)')
_CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
_SHARED_LIBRARY = ["-shared", "-fPIC", "-fno-exceptions"]
_GUARD_BYTES = 2**20


class KernelFaultError(Exception):
    pass


def _instruction(match):
    """Returns the call that stands for inline PTX, with the operands that its text names."""
    name, template, constraints = match.groups()
    operands = _OPERAND.findall(constraints)
    named = (
        operands[int(word[1:])] if word[0] == "%" else word
        for word in re.findall(r"%?\d+", template)
    )
    return f"emulator::{re.sub('[.:]+', '_', name)}({', '.join(named)});"


class Emulated:
    """Builds a text, whose kernels are launched by name. The first is the usual one."""

    def __init__(self, source, optimize=False):
        if "typedef long long int64_t" in source:  # TVM wrote it, after a preamble for NVRTC.
            source = without_macros(source.rpartition("#define ushort unsigned short\n#endif")[2])
        self._kernels = dict(_DEFINITION.findall(source))
        functions = re.split(r"(?=__global__|__device__)", _ASSEMBLY.sub(_instruction, source))
        placed, sizes = zip(*map(_with_shared_arrays_placed, functions), strict=True)
        self._static_bytes = max(sizes)
        text = f'#include "{_HEADER}"\n{"".join(placed)}\n'
        text += f"static_assert({self._static_bytes} <= sizeof emulator::shared);\n"
        text += "static void emulator::call_kernel(int number, Argument* a) {\n"
        for number, (name, parameters) in enumerate(self._kernels.items()):
            arguments = ", ".join(f"a[{place}]" for place in range(parameters.count(",") + 1))
            text += f"  if (number == {number}) {name}({arguments});\n"
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/kernel.so"
            flags = ["-O2" if optimize else "-O0", "-fno-strict-aliasing", "-w", *_CHECKS]
            # g++ would spend a third of the time on linking C++'s library, which nothing here uses.
            command = ["gcc", *flags, *_SHARED_LIBRARY, "-x", "c++", "-", "-lm", "-o", library]
            subprocess.run(command, input=f"{text}}}\n".encode(), check=True)
            self._library = ctypes.CDLL(library)
        self._library.launch.restype = ctypes.c_long

    def parameter_count(self, name):
        return self._kernels[name].count(",") + 1

    def launch(self, grid, block, pointers, backwards=False, dynamic_bytes=0, name=None):
        """Runs in this process. Returns the barriers that each thread passed, or -1 if unequal."""
        return self._library.launch(
            list(self._kernels).index(name) if name else 0,
            (ctypes.c_uint * 6)(*grid, *block),
            ctypes.c_size_t(dynamic_bytes or self._static_bytes),
            (ctypes.c_void_p * len(pointers))(*pointers),
            backwards,
        )

    def run(self, grid, block, tensors, backwards=False, dynamic_bytes=0):
        """Returns each argument as it is afterwards, and the barriers that each thread passed.

        It leaves the counts of `bank_phases` and `bank_conflicts` in those attributes.
        """
        buffers = [_fenced(tensor) for tensor in tensors]
        counts = _fenced(np.zeros(3, np.int64))
        if (child := os.fork()) == 0:
            for fault in (signal.SIGSEGV, signal.SIGILL, signal.SIGTRAP):
                signal.signal(fault, signal.SIG_DFL)
            pointers = [buffer.ctypes.data for buffer in buffers]
            counts[0] = self.launch(grid, block, pointers, backwards, dynamic_bytes)
            for place, name in enumerate(["bank_phases", "bank_conflicts"], start=1):
                counts[place] = ctypes.c_long.in_dll(self._library, name).value
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            raise KernelFaultError(signal.strsignal(-status))
        barriers, self.bank_phases, self.bank_conflicts = counts.tolist()
        if barriers < 0:
            raise KernelFaultError("the threads of a block passed different barriers")
        return buffers, barriers


def _with_shared_arrays_placed(function):
    """Returns a function's text with its shared arrays in the emulator's, and their bytes."""
    used = 0

    def place(match):
        # With no promise of alignment, an array gets the worst that block fusion can give it.
        nonlocal used
        alignment, kind, array, size = match.groups()
        start = -(-used // 16) * 16 + (0 if alignment else 4)
        used = start + int(size) * _ITEMSIZES.get(kind, 4)
        return f"auto& {array} = *({kind} (*)[{size}])((char*)emulator::shared + {start});"

    function = _DYNAMIC.sub(r"auto \1 = (unsigned char*)emulator::shared;", function)
    return _SHARED.sub(place, function), used


def bank_conflicts(kernel):
    """Runs a kernel's first block on zeros. Returns its conflicts, and its phases of 8 lanes."""
    typed = zip(kernel.sizes, kernel.types, strict=True)
    tensors = [np.zeros(size, dtype.name) for size, dtype in typed]
    emulated = Emulated(kernel.source())
    emulated.run((1, 1, 1), kernel.block, tensors, dynamic_bytes=kernel.dynamic_shared_bytes)
    return emulated.bank_conflicts, emulated.bank_phases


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
    buffers |= {name: np.zeros(t.size, t.dtype.name) for name, t in program.counters.items()}
    for stage in program.stages:
        kernel, names = stage.code, stage.reads + stage.writes
        arguments = [buffers[name] for name in names]
        assert tuple(argument.size for argument in arguments) == kernel.sizes
        after, barriers = Emulated(kernel.source()).run(
            kernel.grid, kernel.block, arguments, backwards, kernel.dynamic_shared_bytes
        )
        assert barriers == kernel.barriers
        buffers |= dict(zip(names, after, strict=True))
    assert not any(buffers[name].any() for name in program.counters)
    outputs = {"output": program.output.unpack(buffers["output"], workload.output_shape)}
    outputs |= {
        name: buffers[name].reshape(t.shape) for name, t in workload.further_outputs.items()
    }
    return {name: np.array(output) for name, output in outputs.items()}

"""Runs code for any x86 CPU on this one, with each x86 intrinsic replaced by its model in C."""

import ctypes
import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import tvm

from autosched.backends.cpu.build import BuiltStage, build_module
from autosched.devices.host import detect_cpu
from autosched.measure.builder import Binary
from autosched.sketches.build import parameters_of

# Each intrinsic's name after `llvm.x86.`, and the instruction that it stands for.
INSTRUCTIONS = {
    "sse2.pmadd.wd": "pmaddwd",
    "avx2.pmadd.wd": "pmaddwd",
    "avx512.pmaddw.d.512": "pmaddwd",
    "avx2.pmadd.ub.sw": "pmaddubsw",
    "avx512.pmaddubs.w.512": "pmaddubsw",
    "avx512.vpdpbusd.256": "vpdpbusd",
    "avx512.vpdpbusd.512": "vpdpbusd",
    "avx512.vpdpwssd.256": "vpdpwssd",
    "avx512.vpdpwssd.512": "vpdpwssd",
    "avx2.packssdw": "packssdw",
    "avx512.packssdw.512": "packssdw",
    "avx2.packuswb": "packuswb",
    "avx512.packuswb.512": "packuswb",
    "avx512bf16.dpbf16ps.512": "vdpbf16ps",
    "avx512bf16.cvtneps2bf16.512": "vcvtneps2bf16",
    "ldtilecfg": "ldtilecfg",
    "tilerelease": "tilerelease",
    "tilezero": "tilezero",
    "tileloadd64": "tileloadd",
    "tilestored64": "tilestored",
    "tdpbusd": "tdpbusd",
    "tdpbf16ps": "tdpbf16ps",
    "syscall": "syscall",
}
_TYPE = r"<\d+ x \w+>|\w+"
_DECLARATION = re.compile(rf"^declare (?:\w+ )*?({_TYPE}) @modelled\.([\w.]+)\((.*?)\).*$", re.M)


@cache
def _library():
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/x86_model.so"
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", path, "-lm"], check=True)
        # TVM's JIT looks for the models among the symbols of the whole process.
        return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def _definition(declaration):
    """Returns a function that hands an intrinsic's operands to its model, by way of the stack."""
    result, name, listed = declaration.groups()
    types = [re.match(_TYPE, each)[0] for each in listed.split(", ") if each]
    model = f"@model_{INSTRUCTIONS[name]}"
    parameters = ", ".join(f"{kind} %x{n}" for n, kind in enumerate(types))
    pointers = "".join(f", ptr %p{n}" for n in range(len(types)))
    vector = re.fullmatch(r"<(\d+) x i(\d+)>", result.replace("float", "i32"))
    size = int(vector[1]) * int(vector[2]) // 8 if vector else 0
    lines = [
        f"declare void {model}(i32, ptr{', ptr' * len(types)})",
        f"define internal {result} @modelled.{name}({parameters}) noinline {{",
        "%out = alloca [64 x i8], align 64",
        *(f"%p{n} = alloca {kind}\nstore {kind} %x{n}, ptr %p{n}" for n, kind in enumerate(types)),
        f"call void {model}(i32 {size}, ptr %out{pointers})",
        "ret void" if result == "void" else f"%y = load {result}, ptr %out\nret {result} %y",
        "}",
    ]
    return "\n".join(lines)


def modelled(module, edit=lambda text: text):
    """Returns an LLVM module as one that this CPU runs. `edit` may plant a fault in its text."""
    _library()
    text = edit(module.inspect_source("ll"))
    # Without the instructions, LLVM would move BF16 values by way of float32.
    text = re.sub(r"\bbfloat\b", "i16", text)
    text = text.replace("@llvm.x86.", "@modelled.").replace("@syscall(", "@modelled.syscall(")
    text = _DECLARATION.sub(_definition, text)
    text = re.sub(r'"target-(cpu|features)"="[^"]*"', "nounwind", text)
    level = "x86-64" if detect_cpu().arch == "sse2" else "x86-64-v3"
    target = str(tvm.target.Target({"kind": "llvm", "mcpu": level, "opt-level": 0}))
    escaped = target.replace('"', r"\22")
    text, count = re.subn(r'(?<=!"tvm_target", !")[^"]*', lambda _: escaped, text)
    assert count == 1
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
        file.write(text)
        file.flush()
        return tvm.runtime.load_module(file.name)


@contextmanager
def without_faults(buffers=()):
    """Starts as a new process would, and fails where hardware would have faulted."""
    library = _library()
    fault = ctypes.c_char_p.in_dll(library, "fault")
    fault.value = None
    library.model_tilerelease(0, None)
    ctypes.c_int.in_dll(library, "permitted").value = 0
    ctypes.c_int.in_dll(library, "buffers").value = len(buffers)
    bounds = (ctypes.c_size_t * (2 * len(buffers))).in_dll(library, "bounds")
    bounds[:] = [array.ctypes.data + end for array in buffers for end in (0, array.nbytes)]
    yield
    assert fault.value is None, fault.value
    assert not ctypes.c_int.in_dll(library, "configured_threads").value, "AMX is not released"


class ModelledBuilder:
    """Builds as `LlvmBuilder` does, and keeps the assembly that the real CPU would have run."""

    def __init__(self, cpu, edit=lambda text: text):
        self.cpu, self.edit = cpu, edit
        self.modules = []

    @property
    def assembly(self):
        return "".join(module.inspect_source("asm") for module in self.modules)

    def build(self, program):
        return Binary(program, tuple(self._stage(stage.code) for stage in program.stages))

    def _stage(self, code):
        lowered = code.lower()
        self.modules.append(build_module(lowered, self.cpu))
        function = modelled(self.modules[-1], self.edit)["main"]

        def run(*tensors):
            with without_faults([np.from_dlpack(tensor) for tensor in tensors]):
                function(*tensors)

        return BuiltStage(run, parameters_of(lowered))

"""Does what NNFusion does with a server: asks as its curl does, and takes replies apart."""

import math
import re
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from autosched.backends.cuda.nvrtc import compile_cubin
from tests.emulator import Emulated, unwritten

_C_TYPES = {"float32": "float", "float64": "double", "int8": "char"}


def ask(address, expression, step=None):
    """Returns the whole response, with its headers, or None where NNFusion sees a failure."""
    response = exchange(address, request_bytes(address, expression, step))
    return response if response.startswith("HTTP/1.1 200") else None


def request_bytes(address, expression, step=None):
    lines = [
        "GET / HTTP/1.1",
        f"Host: {address}",
        f"COMPUTE_V1: {expression}",
        *([] if step is None else [f"STEP: {step}"]),
        "Content-Length: 2",
        "Content-Type: application/x-www-form-urlencoded",
    ]
    return "\r\n".join([*lines, "", "-w"]).encode(errors="surrogateescape")


def exchange(address, request):
    host, port = address.split(":")
    with socket.create_connection((host, int(port)), timeout=120) as connection:
        connection.sendall(request)
        stream = connection.makefile("rb")
        head = b"".join(iter(stream.readline, b"\r\n")).decode()
        length = int(re.search(r"Content-Length: (\d+)", head)[1])
        return f"{head}\r\n{stream.read(length).decode()}"


def perf(response):
    """Returns the seconds, the best step and the planned steps, or None."""
    start = (response or "").find("\n// Saved Perf =")
    if start < 0:
        return None
    items = re.split(r"\s+", response[start:])
    return float(items[5]), int(items[12].rstrip(";")), int(items[16].rstrip(";"))


def status(address, expression, steps):
    """Polls, submits if that is needed, and returns the status for the table."""
    response = ask(address, expression, 0)
    if perf(response) and perf(response)[2] >= steps:
        return "completed" if "Antares Tuning Completed in " in response else "tuning"
    ask(address, expression, steps)
    return "submitted"


def _tensors(text):
    found = re.findall(r"(\w+):(\w+)\[([\d, ]+)\]", text)
    return {name: (dtype, tuple(map(int, shape.split(", ")))) for name, dtype, shape in found}


def _launch(text):
    def extent(axis):
        found = re.search(rf"// \[thread_extent\] {axis} = (\d+)", text)
        return int(found[1]) if found else 1

    return [tuple(extent(f"{level}.{a}") for a in "xyz") for level in ("blockIdx", "threadIdx")]


def _declared(tensors):
    return ", ".join(
        f"{_C_TYPES.get(dtype, f'{dtype}_t')}* __restrict__ {name}"
        for name, (dtype, _) in tensors.items()
    )


@dataclass
class Launch:
    source: str
    grid: tuple
    block: tuple
    arguments: list


class Operator:
    """Holds the code that NNFusion generates from a reply."""

    def __init__(self, response, name="Op"):
        assert "\n// BACKEND: c-cuda (autosched)\n" in response
        self.name = name
        listed = response.split("// GLOBALS:")[1].split("\n")[0]
        self.inputs, self.outputs = map(_tensors, listed.split("->"))
        self.tensors = self.inputs | self.outputs
        self.launches = []
        if response.count("// LOCAL: ") == 1:
            body = response[response.index(") {\n") + 4 : response.index("\n}\n")]
            grid, block = _launch(body)
            head = f'extern "C" __global__ void __launch_bounds__({math.prod(block)}) {name}'
            source = f"{head}({_declared(self.tensors)}) {{\n{body}\n}}\n"
            self.launches.append(Launch(source, grid, block, list(self.tensors)))
        else:
            for part in response.replace("template_op", name).split("// LOCAL: ")[1:]:
                self._add_one_of_several(part)

    def _add_one_of_several(self, text):
        kernel, listed = text.split("\n")[0].split(" -- ")
        assert kernel == f"{self.name}_kernel{len(self.launches)}"
        reads, writes = map(_tensors, listed.split(" -> "))
        assert reads and writes
        # It allocates mediates in the order in which it meets them, and numbers them in each call.
        allocated = [name for name in self.tensors if "mediate" in name]
        new = (t for name, t in (reads | writes).items() if name not in self.tensors)
        self.tensors |= {f"mediate{n}": t for n, t in enumerate(new, start=len(allocated))}
        numbers = iter(range(len(self.tensors)))
        arguments = [f"mediate{next(numbers)}" if "mediate" in n else n for n in reads | writes]
        source = text[text.index('extern "C" __global__') : text.index("\n}\n") + 3]
        self.launches.append(Launch(source, *_launch(source), arguments))

    @property
    def code(self):
        """Returns the kernels, and a host function that launches them on NNFusion's pointers."""
        calls = "".join(
            f"  {re.search(rf'{self.name}[_a-z0-9]*', launch.source)[0]}"
            f"<<<dim3{launch.grid}, dim3{launch.block}>>>({', '.join(launch.arguments)});\n"
            for launch in self.launches
        )
        kernels = "".join(launch.source for launch in self.launches)
        return f"{kernels}void call_{self.name}({_declared(self.tensors)}) {{\n{calls}}}\n"

    def run(self, inputs):
        """Returns its outputs, from the emulator."""
        buffers = {n: unwritten(math.prod(shape), t) for n, (t, shape) in self.tensors.items()}
        buffers |= inputs
        for launch in self.launches:
            arguments = [buffers[name] for name in launch.arguments]
            after, _ = Emulated(launch.source).run(launch.grid, launch.block, arguments)
            buffers |= dict(zip(launch.arguments, after, strict=True))
        return [buffers[name].reshape(shape) for name, (_, shape) in self.outputs.items()]


def assert_compiles(operators):
    """Builds them as NNFusion's project does. Without a CUDA toolkit, NVRTC builds the kernels."""
    if nvcc := shutil.which("nvcc"):
        code = "".join(operator.code for operator in operators)
        Path("operators.cu").write_text(f"#include <cuda.h>\n{code}")
        flags = ["-std=c++11", "-arch=sm_80", "-w", "-c", "operators.cu"]
        built = subprocess.run([nvcc, *flags], capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
    else:
        types = "typedef int int32_t; typedef long int64_t; typedef unsigned char uint8_t;\n"
        kernels = (launch.source for operator in operators for launch in operator.launches)
        assert compile_cubin(types + "".join(kernels), "sm_80").image

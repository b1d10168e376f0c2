"""NVIDIA's own Python bindings take the driver calls, over a stand-in for the library."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from autosched.backends.cuda import nvrtc
from tests.support import ROOT

_CALLS = """
import json
from types import SimpleNamespace
import numpy as np
from autosched.backends.cuda.driver import Buffer, Driver, DriverError
from autosched.workloads.tensor import FLOAT32, Tensor

(driver := Driver(0)).open()
data, filled = driver.allocate(8), Buffer(driver, Tensor.flat(8, FLOAT32))
output, seen = filled.pointer, np.zeros(8, np.float32)
driver.upload(data, np.float32([6, 7]))
driver.fill(filled, np.nan)
module, function = driver.load(b"cubin", 70000)
kernel = SimpleNamespace(grid=(1, 2, 3), block=(4, 5, 6), dynamic_shared_bytes=70000)
graph = driver.record(lambda: driver.launch(function, kernel, [data, output]))
ms = driver.time_graph(graph, 2)
driver.download(output, seen)
(shared := Driver(0)).open(own_stream=False)
shared.start_timing()
shared.launch(function, kernel, [data, output])
ms += shared.stop_timing()
for release in ("cuGraphExecDestroy", graph), ("cuModuleUnload", module), ("cuMemFree", data):
    driver.release(*release)
try:
    driver.allocate(2**60)
except DriverError as error:
    gpu = driver.describe()
    driver.expect_to_run(12)
    card = [gpu.name, gpu.arch, driver.memory_bytes, driver.cuda_release, driver.pci_bus_id]
    print(json.dumps([*card, ms, str(seen), str(error)]))
"""


@pytest.mark.nvidia
def test_the_real_bindings_take_every_driver_call():
    pytest.importorskip("cuda.bindings")
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", "libcuda.so.1", "-ldl"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(Path.cwd())}
    assert json.loads(subprocess.check_output([sys.executable, "-c", _CALLS], env=environment)) == [
        "Test GPU",
        "sm_88",
        2**34,
        "CUDA 12.8",
        "0000:3b:00.0",
        5.0,
        "[ 1.  2.  3.  4.  5.  6.  7. nan]",
        "cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY",
    ]


@pytest.mark.nvidia
def test_nvmls_double_has_only_what_the_real_one_has():
    real = pytest.importorskip("pynvml")
    double = runpy.run_path(ROOT / "tests/fake_gpu/pynvml.py")
    names = {name for name in double if name.lower().startswith("nvml")}
    assert len(names) == 8 and names <= set(dir(real))


@pytest.mark.nvidia
def test_registers_are_reported_for_every_build_of_a_kernel(monkeypatch):
    real, options = nvrtc._nvrtc(), []
    build = real.nvrtcCompileProgram
    monkeypatch.setattr(real, "nvrtcCompileProgram", lambda *a: options.extend(a[2]) or build(*a))
    source = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
    first, second = (nvrtc.compile_cubin(source, "sm_80").registers for _ in range(2))
    assert first == second > 0
    assert (b"--no-cache" in options) == (nvrtc.release() >= (12, 9))
    monkeypatch.setattr(real, "nvrtcGetProgramLog", lambda program, buffer: None)
    with pytest.raises(nvrtc.BuildError, match="did not report the registers"):
        nvrtc.compile_cubin(source, "sm_80")

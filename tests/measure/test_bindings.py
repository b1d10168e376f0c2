"""NVIDIA's own Python bindings take the driver calls, over a stand-in for the library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

_CALLS = """
import json
from types import SimpleNamespace
import numpy as np
from autosched.measure.cuda.driver import Driver, DriverError

(driver := Driver(0)).open()
data, output, seen = driver.allocate(2), driver.allocate(8), np.zeros(8, np.float32)
driver.upload(data, np.float32([6, 7]))
driver.fill_with_nan(output, 8)
module, function = driver.load(b"cubin")
kernel = SimpleNamespace(grid=(1, 2, 3), block=(4, 5, 6))
graph = driver.record(lambda: driver.launch(function, kernel, [data, output]))
ms = driver.time_graph(graph, 2)
driver.download(output, seen)
for release in ("cuGraphExecDestroy", graph), ("cuModuleUnload", module), ("cuMemFree", data):
    driver.release(*release)
try:
    driver.allocate(2**60)
except DriverError as error:
    gpu = driver.describe()
    print(json.dumps([gpu.name, gpu.arch, driver.memory_bytes, ms, str(seen), str(error)]))
"""


def test_the_real_bindings_take_every_driver_call():
    pytest.importorskip("cuda.bindings")
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", "libcuda.so.1", "-ldl"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(Path.cwd())}
    assert json.loads(subprocess.check_output([sys.executable, "-c", _CALLS], env=environment)) == [
        "Test GPU",
        "sm_88",
        2**34,
        2.5,
        "[ 1.  2.  3.  4.  5.  6.  7. nan]",
        "cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY",
    ]

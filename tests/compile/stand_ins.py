"""Runs scripts where TVM's CUDA runtime loads over stand-ins, and finds no toolkit."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def completed_with_cuda_13(script):
    Path("versions").write_text("libcudart.so.13 { global: cuda*; };")
    for name in ("libcuda.so.1", "libcudart.so.13"):
        options = f"-Wl,-soname,{name},--version-script=versions"
        source = Path(__file__).with_name("cuda_13.c")
        subprocess.run(["gcc", "-shared", "-fPIC", options, source, "-o", name], check=True)
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT)])
    settings = {"LD_LIBRARY_PATH": str(Path.cwd()), "CUDA_PATH": "none", "PYTHONPATH": path}
    if "FAKE_GPU_TORCH" not in os.environ:  # A CUDA build of PyTorch would bring its libcudart.
        script = f"sys.modules['torch'] = None\n{script}"
    command = [sys.executable, "-c", f"import sys\n{script}"]
    return subprocess.run(command, env=os.environ | settings, text=True, capture_output=True)


def run_with_cuda_13(script):
    done = completed_with_cuda_13(script)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


_EMULATED_COMMAND = """
import tests.fake_gpu.tvm_on_emulator
from autosched.cli.main import main
from autosched.compile import model, profile
model._TIMING_S = profile._TIMING_S = 0
model._LEAST_ROUNDS = profile._LEAST_ROUNDS = 1
sys.argv[1:] = {words!r}
main()
"""


def autosched_on_emulator(*words):
    """Runs a command whose models run in the emulator. It needs the fixture `fake_gpu`."""
    return completed_with_cuda_13(_EMULATED_COMMAND.format(words=list(map(str, words))))

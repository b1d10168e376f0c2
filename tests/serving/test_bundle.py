import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from autosched import AutoschedError, InputError, compile_model, load_model
from autosched.backends.registry import CPU
from autosched.compile.bundle.folder import build_command, staged_bundle
from autosched.devices.cpu import generic_cpu
from autosched.devices.host import detect_cpu
from autosched.report.coverage import compile_summary
from tests.models import Net
from tests.serving.support import ODD_NAME, compiled, record_of, saved

BUNDLE = Path("bundle")
STRICT = "-Wall -Wextra -Wpedantic -Werror -trigraphs"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """Keeps from other tests the variable that `compile_model` sets."""
    monkeypatch.setattr(os, "environ", os.environ.copy())


def bundle_of(library, **changes):
    with staged_bundle(BUNDLE, library, library, replace(record_of(library), **changes)):
        pass


def build(command):
    subprocess.run(command, shell=True, cwd=BUNDLE, check=True)


def run(program):
    command = [program.resolve()]
    return subprocess.run(command, env={}, cwd="/", capture_output=True, text=True, timeout=60)


def test_the_example_builds_with_one_line_and_runs_anywhere_with_no_environment(embedding):
    source = embedding.with_suffix(".onnx")
    result = compile_model(source, bundle=BUNDLE, check=False)
    assert f"  cd bundle && {build_command()} && ./example" in compile_summary(result)
    assert result.as_dict()["bundle"] == {"folder": "bundle", "build_command": build_command()}
    assert result.library == "bundle/model.so" and not Path("model.so").exists()
    assert "Apache License" in (BUNDLE / "licenses/tvm/LICENSE").read_text()
    build(f"{build_command()} {STRICT}")
    moved = BUNDLE.rename("moved away")
    finished = run(moved / "example")
    assert (finished.returncode, finished.stderr) == (0, "")

    x = (np.arange(16 * 64, dtype="f") % 7 / 8).reshape(16, 64)
    session = onnxruntime.InferenceSession(source)
    wanted = session.run(None, {"in0": x, ODD_NAME: np.ones(16, np.int64)})
    lines = finished.stdout.splitlines()
    for line, output, array in zip(lines, session.get_outputs(), wanted, strict=True):
        heading, values = line.split("]")
        assert f"{heading}]" == f"{output.name}: float32{list(array.shape)}"
        np.testing.assert_allclose(np.array(values.split(), "f"), array.ravel()[:8], atol=1e-5)

    library = moved / "model.so"
    library.write_bytes(library.read_bytes()[:20000])
    assert "model.so is damaged" in run(moved / "example").stderr


def test_cpp_decodes_from_eight_threads_and_wrong_calls_are_refused(decoder):
    bundle_of(decoder, threads=2)
    shutil.copy(Path(__file__).with_name("decode.cpp"), BUNDLE)
    build(f"cc {STRICT} -Iinclude -c autosched.c")
    build(f"c++ {STRICT} decode.cpp autosched.o -L. -ltvm_ffi -ldl -pthread -Wl,-rpath,'$ORIGIN'")
    finished = run(BUNDLE / "a.out")
    sums, *answers = finished.stdout.splitlines()
    assert finished.returncode == 0
    assert sums.split() == [str(rows * 256 * 8) for rows in range(7, 15)]
    agreeing = "to agree with the other sizes on"
    assert answers == [
        "-1 'length' is 9 in the input 'new', and the library serves 1..8",
        "-1 axis 1 of the input 'new' is 5, and must be 256",
        f"-1 axis 0 of the input 'shift' is 1, and must be 2 {agreeing} length",
        f"-1 axis 0 of the input 'mask' is 1, and must be 3 {agreeing} length+past length",
        "-1 the input 'mask' is int64, and the model takes float32",
        "-1 the input 'mask' has 1 axes, and the model takes 2",
        "-1 the input 'mask' has no data",
        "-1 the model has no input 'other'; autosched_model.h lists them",
        "-1 the input 'mask' is given twice",
        "-1 the input 'shift' is missing",
        "-1 the model has no output 'other'; autosched_model.h lists them",
        "0 ran",
    ]


def test_a_cpu_that_lacks_an_instruction_is_refused(decoder):
    bundle_of(decoder, features=["amx_int8", "i8mm"])
    build(f"{build_command()} -O0")
    finished = run(BUNDLE / "example")
    assert finished.returncode == 1 and "this CPU lacks" in finished.stderr


def test_a_model_that_sorts_gets_the_library_for_that():
    net = Net()
    largest, _ = net.TopK(net.input(7), [2], outputs=2)
    compiled(saved(net, Path("model.onnx"), y=largest), Path("model.so"), bundle=BUNDLE)
    build(f"{build_command()} -O0")
    assert run(BUNDLE / "example").stdout == "y: float32[2] 0.75 0.625\n"


def small_model(operator):
    net = Net()
    return saved(net, Path("model.onnx"), y=getattr(net, operator)(net.input(4)))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_bundle_is_replaced_whole_or_not_at_all_and_other_files_stay():
    BUNDLE.mkdir()
    (BUNDLE / "mine.c").write_text("mine")
    compiled(small_model("Relu"), Path("model.so"), bundle=BUNDLE)
    earlier = contents(BUNDLE)
    assert earlier[BUNDLE / "model.so"] == Path("model.so").read_bytes()
    with pytest.raises(InputError, match="TVM runs NonZero or Compress in Python"):
        compiled(small_model("NonZero"), BUNDLE / "model.so", bundle=BUNDLE)
    assert contents(BUNDLE) == earlier

    compiled(small_model("Neg"), BUNDLE / "model.so", bundle=BUNDLE)
    assert load_model(BUNDLE / "model.so")(in0=np.ones(4, "f"))["y"][0] == -1
    assert (BUNDLE / "mine.c").read_text() == "mine"

    (BUNDLE / "libtvm_ffi.so").unlink()
    (BUNDLE / "libtvm_ffi.so").mkdir()
    earlier = contents(BUNDLE)
    with pytest.raises(AutoschedError, match="is a folder"):
        compiled(small_model("Relu"), BUNDLE / "model.so", bundle=BUNDLE)
    assert contents(BUNDLE) == earlier


def test_a_bundle_that_cannot_work_is_refused():
    path, local = small_model("Relu"), CPU.local_target(threads=1)
    other = generic_cpu("sse2" if detect_cpu().arch == "neon" else "neon")
    foreign = replace(local, machine=replace(local.machine, device=other))
    with pytest.raises(InputError, match="make the bundle on a machine of that architecture"):
        compiled(path, Path("model.so"), bundle=BUNDLE, target=foreign)
    with pytest.raises(InputError, match="--bundle is for a CPU"):
        compile_model(path, bundle=BUNDLE, device="a100")
    with pytest.raises(InputError, match="is a file; name a folder"):
        compiled(path, Path("model.so"), bundle=path)
    assert not BUNDLE.exists()
    Path("example.c").write_text("mine")
    with pytest.raises(InputError, match=r"example\.c is no part of an earlier bundle"):
        compiled(path, Path("model.so"), bundle=Path())

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from autosched import AutoschedError, InputError, load_model
from autosched.backends.registry import CPU
from autosched.devices.cpu import generic_cpu
from autosched.devices.host import detect_cpu
from autosched.devices.precision import Precision, Products
from autosched.serving import record as records
from autosched.serving.tvm_runtime import RUNTIME, package_folder
from tests.models import Net
from tests.serving.support import compiled, embedding_inputs, record_of, saved

LIBRARY = Path("model.so")


def without_record(library):
    LIBRARY.write_bytes(library.read_bytes().replace(b".autosched\0", b".something\0"))


def with_record(library, **changes):
    without_record(library)
    records.write_record(LIBRARY, replace(record_of(library), **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"instruction_set": "neon", "features": ["amx_int8"]}, "this CPU lacks .*--device"),
        ({"features": ["amx_int8", "i8mm"]}, "this CPU lacks (amx_int8|i8mm)"),
        ({"tvm": "0.9.1"}, r"built with TVM 0\.9\.1.*apache-tvm==0\.9\.\*"),
        ({"format": 2, "autosched": "7.0"}, "compiled by autosched 7.0"),
    ],
)
def test_a_library_for_something_else_is_refused_before_it_loads(embedding, changes, message):
    with_record(embedding, **changes)
    with pytest.raises(InputError, match=message):
        load_model(LIBRARY)
    assert str(LIBRARY.resolve()) not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="needs a machine with no GPU")
def test_a_gpu_library_says_what_it_needs(embedding):
    with_record(embedding, device="cuda", device_name="A100")
    with pytest.raises(AutoschedError, match="built for A100, and needs an NVIDIA GPU"):
        load_model(LIBRARY)


def test_other_files_are_refused(embedding):
    without_record(embedding)
    Path("empty.so").touch()
    os.mkfifo("pipe.so")
    for path, message in [
        (LIBRARY, "earlier release.*`autosched compile` on its model again"),
        (embedding.with_suffix(".onnx"), "not a library from `autosched compile`"),
        (package_folder("tvm") / "lib" / RUNTIME, "not a library from"),
        ("empty.so", "not a library from"),
        ("absent.so", "cannot read the library absent.so: No such file"),
        (".", "not a file"),
        ("pipe.so", "not a file"),
    ]:
        with pytest.raises(InputError, match=message):
            load_model(path)


def test_damage_is_found_anywhere(embedding):
    whole = embedding.read_bytes()
    cut = [whole[:end] for end in (10, 100, len(whole) // 2, len(whole) - 1)]
    places = [40, 70, 5000, len(whole) // 2, whole.rindex(b"float32"), whole.rindex(b'"seal"')]
    changed = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for contents in cut + changed:
        LIBRARY.write_bytes(contents)
        with pytest.raises(InputError, match="is damaged"):
            load_model(LIBRARY)


def test_the_record_is_a_section_that_survives_strip(embedding):
    odd = Path(os.fsdecode(b"\xff.so"))
    subprocess.run(["strip", embedding, "-o", odd], check=True)
    assert load_model(odd)(embedding_inputs(0))["y"].any()
    subprocess.run(["objcopy", "--dump-section", ".autosched=record.json", odd], check=True)
    assert json.loads(Path("record.json").read_text())["instruction_set"] == detect_cpu().arch


def adding(amount):
    net = Net()
    path = saved(net, Path("model.onnx"), y=net.Add(net.input(2), amount))
    compiled(path, LIBRARY)
    return load_model(LIBRARY)


def test_a_library_that_is_compiled_anew_loads_as_the_new_one():
    models = [adding(1.0), adding(2.0)]
    assert [model(in0=np.zeros(2, "f"))["y"][0] for model in models] == [1, 2]
    assert load_model(LIBRARY)._library is models[1]._library
    del models
    assert str(LIBRARY.resolve()) not in Path("/proc/self/maps").read_text()


def test_more_threads_than_cores_are_cut_down(embedding, caplog):
    with_record(embedding, threads=1000)
    model = load_model(shutil.copy(LIBRARY, "copy.so"))
    assert model.threads <= len(os.sched_getaffinity(0))
    assert "built for 1000 threads" in caplog.text
    wanted = load_model(embedding)(embedding_inputs(0))["y"]
    np.testing.assert_array_equal(model(embedding_inputs(0))["y"], wanted)


@pytest.mark.skipif(detect_cpu().arch == "neon", reason="links for x86")
@pytest.mark.parametrize(("products", "needed"), [("float32", []), ("bf16", ["avx512_bf16"])])
def test_only_the_features_of_its_precision_are_needed(products, needed):
    features = frozenset({"avx512_vnni", "avx512_bf16", "avx512_fp16"})
    local = CPU.local_target(threads=1)
    machine = replace(
        local.machine,
        device=replace(generic_cpu("avx512"), features=features),
        precision=Precision(products=Products.named(products)),
    )
    net = Net()
    path = saved(net, Path("model.onnx"), y=net.MatMul(net.input(32, 64), net.weights(64, 64)))
    compiled(path, LIBRARY, target=replace(local, machine=machine))
    assert (record_of(LIBRARY).instruction_set, record_of(LIBRARY).features) == ("avx512", needed)

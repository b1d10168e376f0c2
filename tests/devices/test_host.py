import json
import os

import pytest

from autosched.devices import host
from autosched.devices.described import checked_device
from autosched.errors import InputError

AVX2 = "sse2 avx2 fma bmi1 bmi2 f16c movbe"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("cpuinfo", "name", "arch"),
    [
        (f"model name\t: Some  CPU\nflags\t: {AVX2}", "Some CPU", "avx2"),
        (f"model name: X\nflags: {AVX2} avx512f", "X", "avx2"),
        (
            f"model name: X\nflags: {AVX2} avx512f avx512bw avx512cd avx512dq avx512vl",
            "X",
            "avx512",
        ),
        ("model name: X\nflags: sse2 avx", "X", "sse2"),
        ("Features: fp asimd\nCPU implementer: 0x41\nCPU part: 0xd0c", "Arm 0x41:0xd0c", "neon"),
    ],
)
def test_detects_name_vector_unit_and_caches(tmp_path, cpuinfo, name, arch):
    write(tmp_path, {"proc/cpuinfo": cpuinfo})
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "2048K")]
    for number, (level, kind, size) in enumerate(caches):
        folder = tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{number}"
        write(folder, {"level": str(level), "type": kind, "size": size})
    cpu = host.detect_cpu(tmp_path)
    assert (cpu.name, cpu.arch, cpu.l1_bytes, cpu.l2_bytes) == (name, arch, 48 * 2**10, 2**21)


def test_obeys_affinity_siblings_and_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 4})
    for cpu in range(8):
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        write(topology, {"thread_siblings_list": f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}"})
    assert host.usable_cores(tmp_path) == 3
    limits = {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000", "memory.max": "999"}
    write(tmp_path, {"proc/self/cgroup": "0::/job/step"})
    write(tmp_path / "sys/fs/cgroup", limits)
    assert (host.usable_cores(tmp_path), host.usable_memory_bytes(tmp_path)) == (2, 999)


@pytest.mark.parametrize("threads", [0, -1, 100_000])
def test_impossible_thread_counts_are_refused(threads):
    with pytest.raises(InputError, match="choose from 1 to"):
        host.local_machine(threads)


def test_features_are_listed_outside_the_key_and_survive_a_description(tmp_path):
    cpus = []
    for number, extra in enumerate(["", "avx_vnni sha_ni"]):
        write(tmp_path / str(number), {"proc/cpuinfo": f"model name: X\nflags: {AVX2} {extra}"})
        cpus.append(host.detect_cpu(tmp_path / str(number)))
    plain, with_vnni = cpus
    assert (plain.features, with_vnni.features) == (set(), {"avx_vnni"})
    assert plain.key == with_vnni.key
    assert "features" not in plain.description
    assert checked_device(json.loads(json.dumps(with_vnni.description)), "x.json") == with_vnni
    with pytest.raises(InputError, match=r"x\.json: features must be a list of any of avx_vnni"):
        checked_device(plain.description | {"features": ["vnni"]}, "x.json")

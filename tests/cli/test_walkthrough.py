"""Runs the commands of docs/v100-to-nnfusion.md as they are written, against the test doubles."""

import re
import shlex
from pathlib import Path

import pytest

from autosched.workloads.conv2d import Conv2d
from tests.formats.test_export import rows_of
from tests.support import ROOT, autosched

PAGE = (ROOT / "docs" / "v100-to-nnfusion.md").read_text()


@pytest.mark.torch
def test_a_list_goes_from_a_v100_to_nnfusion(fake_libraries, no_tracker, monkeypatch):
    Path("resnet50_const_conv_kernels.txt").write_text(Conv2d(1, 8, (8, 8), 16, (1, 1)).line)
    _doctor, on_v100, *on_a100 = (
        shlex.split(line.replace("--trials 1000", "--trials 8"))
        for line in re.findall(r"^    autosched (.*)", PAGE, re.MULTILINE)
    )
    with monkeypatch.context() as v100:
        v100.setenv("FAKE_GPU_NAME", "Tesla V100-PCIE-16GB")
        v100.setenv("FAKE_GPU_ARCH", "70")
        v100.setenv("FAKE_GPU_TORCH", "cu12")
        assert "portable schedules of 1 of 1 kernels beat" in autosched(*on_v100).stdout
    _, tuned, exported = (autosched(*command) for command in on_a100)
    assert "1 kernels of Tesla V100-PCIE-16GB" in tuned.stderr
    assert len(rows_of("kernel_cache.db")) == 5
    shown = shlex.split(
        PAGE[PAGE.index("    nnfusion ") : PAGE.index("Keep every")].replace("\\\n", "")
    )
    printed = exported.stdout.partition("Run NNFusion with:")[2].replace(str(Path.cwd()), "/data")
    assert shlex.split(printed) == shown

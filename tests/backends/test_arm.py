"""Cross-builds kernels for Arm, and runs them under QEMU."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from autosched.backends.cpu.build import BuiltStage, build_module
from autosched.backends.cpu.template_list import TEMPLATES
from autosched.backends.cpu.templates.low_precision.product.space import PanelMatmul
from autosched.backends.cpu.templates.low_precision.strassen.space import DenseStrassen
from autosched.measure.builder import Binary
from autosched.sketches.build import parameters_of
from autosched.sketches.space import ExpressionSpace
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import Dense
from tests.backends import instruction_cases as cases
from tests.support import CPUS

QEMU, COMPILER = "qemu-aarch64", "aarch64-linux-gnu-gcc"

pytestmark = pytest.mark.skipif(
    not (shutil.which(QEMU) and shutil.which(COMPILER)),
    reason="needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
)

PLANAR = ("nchw", "nchw")
CONV = "cudnn_convolution_op_float"
OTHERS = [
    replace(cases.PADDED, filters=22, layouts=PLANAR),
    Conv2d(1, 13, (9, 27), 11, (1, 1), epilogue=cases.FUSED),
    replace(cases.DEPTHWISE, channels=10, filters=10, groups=10, layouts=PLANAR),
    Dense(1, 7, 67, 45, epilogue=cases.FUSED),
    Dense(1, 51, 256, 128, epilogue=cases.FUSED),
    parse_line("elementwise_float|o+7_45|x0+315_0_45_1|x1+45_0_0_1|f+add_0_1_erf_2_sigmoid_3"),
    parse_line("reduce_float|i+3_21_50|f+mean"),
    parse_line("concat_float|n+6|i+40_7_64"),
    parse_line("byte_range_float|i+333"),
    parse_line("row_norm_float|i+5_45|f+layer"),
    parse_line("row_norm_float|i+5_45|f+softmax"),
    parse_line("group_norm_float|i+2_6_5_13|g+3|e+silu"),
    parse_line("resize_float|i+1_3_5_8|o+13_21|w+2_2"),
    parse_line("depth_to_space_float|i+1_12_7_11|o+13_20|ws+2_2|p+1_1"),
    parse_line("dense_float|i+7_19|w+19_13|o+7_13|order+km_nk_nm"),
    parse_line(f"{CONV}|i+1_5_6_6|w+7_5_3_3|o+1_7_6_6|ws+1_1|wd+1_1|p+1_1|order+nhwc_hwio_nhwc"),
    parse_line(
        f"{CONV}|i+1_6_6_6|w+6_1_3_3|o+1_6_6_6|ws+1_1|wd+1_1|p+1_1|g+6|order+nchw_hwio_nchw"
    ),
    *cases.windows(),
]


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """Returns the command that runs a stage."""
    path = tmp_path_factory.mktemp("arm") / "driver"
    output_of(COMPILER, "-O1", Path(__file__).with_name("arm_driver.c"), "-o", path, "-ldl")
    libc = Path(output_of(COMPILER, "-print-file-name=libc.so.6").strip()).resolve()
    return [QEMU, "-cpu", "max", "-L", libc.parents[1], path]


class EmulatedBuilder:
    def __init__(self, cpu, driver):
        self.cpu, self._driver = cpu, driver
        self.libraries = []

    def build(self, program):
        return Binary(program, tuple(self._stage(stage.code) for stage in program.stages))

    def _stage(self, code):
        lowered = code.lower()
        library = Path(f"stage{len(self.libraries)}.so").resolve()
        self.libraries.append(library)
        build_module(lowered, self.cpu).write_to_file("stage.o")
        output_of(COMPILER, "-shared", "stage.o", "-o", library, "-lm")

        def run(*tensors):
            arrays = {f"buffer{n}": np.from_dlpack(tensor) for n, tensor in enumerate(tensors)}
            for name, array in arrays.items():
                array.tofile(name)
            output_of(*self._driver, library, *arrays)
            for name, array in arrays.items():
                array[:] = np.fromfile(name, array.dtype)

        return BuiltStage(run, parameters_of(lowered))


@pytest.mark.parametrize("dot", cases.rows("neon"), ids=cases.row_name)
def test_each_instruction_gives_right_products(driver, dot):
    builder = EmulatedBuilder(cases.cpu_for(dot), driver)
    cases.expect_right_products(dot, builder)
    mnemonic = {"fma": "fmla", "integer multiply": "mla"}.get(dot.name, dot.name)
    listings = [output_of("aarch64-linux-gnu-objdump", "-d", path) for path in builder.libraries]
    packing_stages = 0 if dot.is_integer else 1  # The batched product has one.
    assert sum(mnemonic not in listing for listing in listings) == packing_stages


def test_every_other_template_gives_right_results(driver):
    builder = EmulatedBuilder(CPUS["neon"], driver)
    seen = set()
    for workload in OTHERS:
        harness = cases.harness_for(workload, builder.cpu)
        for space in harness.spaces:
            seen.add(type(space))
            for schedule in cases.schedules_of(space):
                cases.expect_right(harness, schedule, builder)
    ours = (template for template in TEMPLATES if not issubclass(template, ExpressionSpace))
    others = {template for template in ours if not hasattr(template, "instructions")}
    assert seen == others | {PanelMatmul, DenseStrassen}

import itertools

import pytest

from autosched.workloads.concat import Concat
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.post_ops import RELU, activation_of

PADDINGS = [(0, 0, 0, 0), (1, 1, 1, 1), (0, 0, 1, 1), (0, 1, 0, 1), (1, 0, 1, 0), (2, 2, 2, 2)]
LAYOUTS = list(itertools.product(["nchw", "nchwc"], repeat=2))
BOUNDS = [(0, 6), (0, 1), (-1, 1), (0, 1.0000001), (float("-inf"), 0)]
CLIPS = [None, RELU, *(activation_of("clip", *bounds) for bounds in BOUNDS)]
FORMULAS = [
    (("sub", (0, 1)),),
    (("sub", (1, 0)),),
    (("sub", (0, 0)),),
    (("sub", (0, 1)), ("sub", (2, 1))),
]


def near_relatives():
    for padding, layouts in itertools.product(PADDINGS, LAYOUTS):
        window = {"padding": padding, "layouts": layouts}
        yield Pool2d("max", 1, 16, (8, 8), (3, 3), **window)
        for clip in CLIPS:
            yield Conv2d(1, 16, (8, 8), 16, (3, 3), epilogue=Epilogue.of(activation=clip), **window)
    for product, clip in itertools.product([Dense, BatchMatmul], CLIPS):
        yield product(1, 4, 4, 4, Epilogue.of(activation=clip))
    for widths in [(2, 2), (1, 3), (3, 1)]:
        yield Concat(1, widths)
    for steps, other in itertools.product(FORMULAS, [View(8, 0, (1,)), View(1, 0, (0,))]):
        yield Elementwise((8,), (View(8, 0, (1,)), other), steps)
    yield Elementwise((8,), (View(8, 0, (1,)),))
    for step in range(500):  # These are the slices of a long LSTM.
        yield Elementwise((8,), (View(4000, 8 * step, (1,)),))


def test_different_kernels_have_different_names():
    names = [workload.name for workload in near_relatives()]
    assert len(set(names)) == len(names)


CONV = "cudnn_convolution_op_float|i+1_64_56_56|w+64_64_3_3|ws+1_1|wd+1_1"


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{CONV}|o+1_64_56_56|p+1_1", "3x3 64>64 @56"),
        (f"{CONV}|o+1_64_54_54|p+0_0|l+nchw_nchwc", "3x3 64>64 @56 p0 p>b"),
        (f"{CONV}|o+1_64_56_56|p+1_1|e+bias_clip_0_6", "3x3 64>64 @56 +bias+clip 0..6"),
        ("elementwise_float|o+8|x0+8_0_1|x1+8_0_1|f+add_0_1", "add 8"),
        ("concat_float|n+1|i+4_4", "concat 2>1x8"),
    ],
)
def test_a_name_spells_out_only_what_is_unusual(line, name):
    assert parse_line(line).name == name

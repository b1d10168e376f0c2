"""A reply, once NNFusion has cut it up and put it together again, builds and is right."""

import numpy as np
import pytest

from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.cuda.nvrtc import compile_cubin
from autosched.backends.cuda.tvm_text import standalone_source
from autosched.backends.registry import spaces_for
from autosched.devices.precision import Precision
from autosched.formats.exports.antares_reply import reply_source
from autosched.workloads.antares.translation import translate
from tests.antares.cases import CASES, dot, expression
from tests.antares.evaluation import assert_matches, random_inputs
from tests.antares.nnfusion import Operator, assert_compiles
from tests.support import gpu

MACHINE = gpu().allowing(Precision(winograd=False, tf32=True, repacking=False))


def spaces_of(text):
    return spaces_for(translate(text).workload, MACHINE)


def reply(text, space, schedule=None):
    return reply_source(translate(text), space.program(schedule or space.default))


@pytest.mark.parametrize("half", range(2))
def test_the_default_of_every_space_is_right_and_compiles(half):
    operators = []
    for text, _ in list(CASES.values())[half::2]:
        inputs = random_inputs(text)
        for space in spaces_of(text):
            operators.append(Operator(reply(text, space), f"Op{len(operators)}"))
            tolerance = space.tolerance(space.default)
            assert_matches(operators[-1].run(inputs), text, inputs, tolerance)
    assert max(len(operator.launches) for operator in operators) > 1
    assert_compiles(operators)


def test_a_reply_has_the_lines_that_each_version_reads():
    text = dot(4, 8, 2)
    space = spaces_of(text)[0]
    tensors = "input0:float32[4, 8], input1:float32[8, 2] -> output0:float32[4, 2]"
    schedule = space.refit(space.default.knobs | {"split": 1})
    assert reply(text, space, schedule).splitlines()[:5] == [
        "///4-8/float32/input0,8-2/float32/input1:4-2/float32/output0",
        f"// GLOBALS: {tensors}",
        "// BACKEND: c-cuda (autosched)",
        "// BACKEND = c-cuda (autosched)",
        f"// LOCAL: template_op_kernel0 -- {tensors}",
    ]


def test_a_split_product_passes_its_parts_through_a_mediate():
    text = dot(1, 300, 10)
    space, inputs = spaces_of(text)[0], random_inputs(text)
    operator = Operator(reply(text, space, space.refit(space.default.knobs | {"split": 4})))
    assert [launch.arguments[2:] for launch in operator.launches] == [
        ["mediate0"],
        ["mediate0", "output0"],
    ]
    assert_matches(operator.run(inputs), text, inputs)


def test_each_of_several_kernels_lists_every_earlier_mediate():
    text = expression(
        "mediate0[N] >=! input0[N, K]; mediate1[K] +=! input0[N, K] - mediate0[N]; "
        "mediate2[] <=! mediate1[K]; output0[K] = mediate1[K] - mediate2[]",
        (9, 40),
    )
    inputs = random_inputs(text)
    operator = Operator(reply(text, spaces_of(text)[0]))
    assert len(operator.launches) == 4
    assert_matches(operator.run(inputs), text, inputs)


def test_skipped_numbers_stay_and_other_names_are_numbered():
    def globals_of(first, second):
        text = expression("c[N] = input0[N] - input1[N]", (8,), (8,))
        text = text.replace("input1", second).replace("input0", first)
        operator = Operator(reply(text, spaces_of(text)[0]))
        return [*operator.inputs, *operator.outputs]

    assert globals_of("input10", "input2") == ["input2", "input10", "output0"]
    assert globals_of("at", "wanted") == ["input0", "input1", "output0"]


def instructions(source):
    """Returns the machine code of the one kernel in the text, without its names."""
    image = compile_cubin(standalone_source(source), "sm_80").image
    table, count = (int.from_bytes(image[at:end], "little") for at, end in ((40, 48), (60, 62)))
    sections = np.frombuffer(image, "<u8", 8 * count, table).reshape(-1, 8)
    ((start, size),) = sections[sections[:, 1] & 4 > 0][:, 3:5]
    return image[start : start + size]


@pytest.mark.parametrize("name", ["convolution", "max pool", "global pool", "gelu", "integers"])
def test_nnfusion_builds_the_machine_code_that_was_timed(name):
    text, _ = CASES[name]
    space = spaces_of(text)[0]
    schedule = space.refit(
        space.default.knobs | {"split": 1} if "split" in space.choices else space.default.knobs
    )
    (timed,) = kernels_of(space.program(schedule))
    (launch,) = Operator(reply(text, space, schedule)).launches
    assert instructions(launch.source) == instructions(timed.source())

"""Points of TVM's sketches are valid, and build kernels that are right."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tvm import te, topi

from autosched.backends.cpu.measurer import CpuMeasurer
from autosched.backends.cuda.nvrtc import compile_cubin
from autosched.backends.registry import spaces_for
from autosched.costmodel.features import featurize
from autosched.db.connection import Connection
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine
from autosched.search import costmodel_sampler
from autosched.sketches.reader import read_function
from autosched.workloads.lines import parse_line
from autosched.workloads.tensor import FLOAT32
from tests.sketches.operators import OPERATORS, distance, function
from tests.support import CPUS, DISTANCE, MACHINE, FlatRunner, autosched, gpu, run_tuner, write_list


def spaces_of(name, machine):
    return spaces_for(read_function(function(name)).expression, machine)


@pytest.mark.parametrize("name", OPERATORS)
def test_every_kind_of_operator_is_right_on_the_cpu(name):
    machine = local_machine(None)
    sketches, rule = spaces_of(name, machine)
    drawn = map(sketches.schedule, sketches.sample(np.random.default_rng(0), 3))
    harness = CpuMeasurer(machine)._harness(sketches.workload)
    for schedule in (sketches.default, rule.default, *drawn):
        assert harness.fault(schedule, harness.executable(schedule)) is None, schedule


def test_a_wrong_second_output_is_caught():
    machine = local_machine(None)
    sketches, _ = spaces_of("moments", machine)
    harness = CpuMeasurer(machine)._harness(sketches.workload)
    harness.expected_outputs["y1"][3] += 1
    assert "differs" in harness.fault(sketches.default, harness.anchor)


@pytest.mark.parametrize("machine", [MACHINE, gpu()], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", ["distance", "softmax", "padded"])
def test_drafts_are_valid_and_have_finite_features(name, machine):
    space, _ = spaces_of(name, machine)
    rng = np.random.default_rng(0)
    drawn = space.sample(rng, 50)
    points = np.vstack([drawn, space.mutate(rng, drawn, 50), space.neighbours(space.default)])
    assert len(drawn) > 4 and space.valid(points).all()
    assert all(start in space for start in space.starting_points)
    assert np.isfinite(featurize(space, points)).all()
    assert all(space.refit(s.knobs) == s for s in map(space.schedule, drawn[:5]))


def test_a_schedule_moves_to_another_size_and_other_threads():
    small, _ = spaces_of("distance", MACHINE)
    large, _ = spaces_for(
        read_function(te.create_prim_func(distance(rows=48))).expression, local_machine(1)
    )
    assert small.workload.distance(large.workload) == pytest.approx(1)
    assert small.workload.distance(spaces_of("bytes", MACHINE)[0].workload) == np.inf
    moved = large.refit(small.default.knobs)
    assert moved in large and moved.knobs["sketch"] == small.default.knobs["sketch"]


def test_a_packing_lets_vectors_run_along_an_operand_that_lies_the_other_way():
    large = read_function(te.create_prim_func(distance(64, 64, 64))).expression
    space, _ = spaces_for(large, MACHINE)
    assert space.design_space.sketches[space.default.knobs["sketch"]].packing
    assert not featurize(space, space.points([space.default]))[0, 8]  # Nothing is gathered.


def test_a_search_tries_each_layout_early(connection):
    large = read_function(te.create_prim_func(distance(64, 64, 64))).expression
    sketches = spaces_for(large, MACHINE)[0].design_space.sketches
    trials = run_tuner(connection, {large: 1}, FlatRunner(), trials=4).new_trials
    tried = {sketches[t.schedule.knobs.get("sketch", 0)].packing for t in trials[:1] + trials[2:]}
    assert len(tried) == 3


@pytest.mark.parametrize("columns", [24, 48, 56, 384])
@pytest.mark.parametrize("arch", CPUS)
def test_a_start_fills_the_registers_with_vectors_that_llvm_keeps_whole(arch, columns):
    tensors = f"x0+float32_96_64|x1+float32_64_{columns}|y0+float32_96_{columns}"
    product = parse_line(f"expression|{tensors}|f+y0=sum(x0[i0,k0]*x1[k0,i1],k0=64)")
    space, _ = spaces_for(product, Machine(CPUS[arch], 1))
    features = space.cost(space.points([space.default])).features
    length = int(features["vector_length"][0])
    assert length.bit_count() == 1 or length < CPUS[arch].lanes(FLOAT32)
    assert features["spilled"] == 0
    assert features["accumulators"] * CPUS[arch].registers >= 8


def test_a_stuck_search_leaves_the_models_favourites(monkeypatch):
    def tried():
        with closing(Connection(Path(f"{costmodel_sampler._STUCK_TRIALS}.db"), create=True)) as own:
            run = run_tuner(own, {DISTANCE: 1}, FlatRunner(), trials=96, early_stop=False)
        return [trial.schedule for trial in run.new_trials]

    leaving = tried()
    monkeypatch.setattr(costmodel_sampler, "_STUCK_TRIALS", 1000)
    staying = tried()
    assert leaving[:48] == staying[:48]

    def unlike_the_best(schedules):
        return sum(1 - schedule.sameness(schedules[0]) for schedule in schedules[48:])

    assert unlike_the_best(leaving) > unlike_the_best(staying)


def transposed_space(machine, channels=64):
    data = te.placeholder((1, channels, 8, 8), name="data")
    weights = te.placeholder((channels, 32, 4, 4), name="weights")
    output = topi.nn.conv2d_transpose_nchw(data, weights, (2, 2), 1, "float32", (0, 0))
    expression = read_function(te.create_prim_func([data, weights, output])).expression
    return spaces_for(expression, machine)[0]


def live_share(space, schedule):
    return space.cost(space.points([schedule])).features["live_share"][0]


def test_a_transposed_convolution_starts_without_its_zeros_and_is_right():
    space = transposed_space(MACHINE)
    start = min(space.starting_points, key=lambda start: live_share(space, start))
    assert live_share(space, start) == 0.25
    harness = CpuMeasurer(local_machine(None))._harness(space.workload)
    assert harness.fault(start, harness.executable(start)) is None


@pytest.mark.parametrize(
    ("change", "share"),
    [
        ({}, 0.25),
        ({"y0.i2.3": 1}, 0.5),
        ({"unroll": 0}, 1),
        ({"t0.at": 0}, 1),
        ({"sketch": 0}, 0.5),
    ],
)
def test_zeros_are_dropped_only_where_tvm_can_tell_them(change, share):
    space = transposed_space(MACHINE)
    tiles = {"y0.i1.3": 8, "y0.i2.1": 8, "y0.i2.3": 2, "y0.i3.3": 2, "y0.k1.1": 2, "y0.k2.1": 2}
    knobs = {"sketch": 3, "t0.at": 1, "t1.at": 1, "unroll": 64, **tiles}
    assert live_share(space, space.refit(knobs | change)) == share


def test_a_scattered_copy_is_not_unrolled_at_length():
    space = transposed_space(MACHINE, channels=128)
    knobs = {"sketch": 3, "t2.at": 5, "y0.i1.1": 1, "y0.i1.3": 16, "y0.i2.1": 2}
    points = np.vstack([space._point_of(knobs | {"unroll": steps}) for steps in (64, 512)])
    assert space.valid(space._repaired(points)).tolist() == [True, False]


def test_a_minimum_starts_with_vectors_that_llvm_keeps_whole():
    first, second = (te.placeholder((96, 96), name=name) for name in "ab")
    k = te.reduce_axis((0, 96), "k")
    shortest = te.compute((96, 96), lambda i, j: te.min(first[i, k] + second[k, j], axis=k))
    expression = read_function(te.create_prim_func([first, second, shortest])).expression
    space, _ = spaces_for(expression, MACHINE)
    lengths = space.cost(space.points(space.starting_points)).features["vector_length"]
    assert set(lengths) <= {8, 16, 32}


@pytest.mark.nvidia
@pytest.mark.parametrize("name", ["distance", "softmax", "argmax", "bags"])
def test_gpu_sketches_build(name):
    for space in spaces_of(name, gpu()):
        for stage in space.program(space.default).stages:
            assert compile_cubin(stage.code.source(), "sm_80").registers


def test_a_gpu_sketch_is_checked_and_timed_by_the_usual_worker(fake_gpu, no_tracker):
    listed = write_list(spaces_of("distance", gpu())[0].workload)
    done = autosched("tune", listed, "--target", "cuda", "--trials", "1", "--json")
    (kernel,) = json.loads(done.stdout)["kernels"]
    assert kernel["schedule"]["template"] == "cuda.sketch" and kernel["best_ms"] > 0


def test_the_default_is_a_point_that_tvm_takes():
    data, weights = te.placeholder((1, 4, 4, 16)), te.placeholder((4, 4, 16, 16))
    c, y, x = te.reduce_axis((0, 16)), te.reduce_axis((0, 4)), te.reduce_axis((0, 4))

    def grown(n, i, j, f):  # TVM refuses tiles for which halving leaves a loop no fixed size.
        return te.sum(data[n, (i + y) // 2, (j + x) // 2, c] * weights[y, x, c, f], [y, x, c])

    function = te.create_prim_func([data, weights, te.compute((1, 4, 4, 16), grown)])
    space, _ = spaces_for(read_function(function).expression, gpu())
    assert space.program(space.default).stages


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"halves"}))
def test_every_kind_of_operator_is_right_on_a_real_gpu(name):
    from autosched.backends.registry import CUDA

    with CUDA.open_runner(CUDA.local_target()) as runner:
        sketches, rule = spaces_of(name, runner.machine)
        drawn = map(sketches.schedule, sketches.sample(np.random.default_rng(0), 4))
        for schedule in (sketches.default, rule.default, *drawn):
            assert runner.measure(sketches.workload, schedule, None).outcome == "ok", schedule

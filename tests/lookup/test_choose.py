import random
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.backends.cpu.templates.pointwise.space import PointwiseConv2d
from autosched.backends.registry import spaces_for
from autosched.db import runs
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.precision import Precision
from autosched.lookup.choose import Lookup
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.kernel_list import read_kernel_list
from autosched.workloads.matmul import Dense
from autosched.workloads.post_ops import RELU
from tests.support import (
    CPUS,
    LARGE,
    MACHINE,
    RESNET50,
    WIDE_POINTWISE,
    default_of,
    some_schedules,
    timed,
)

FUSED = replace(LARGE, layouts=("nchwc", "nchwc"), epilogue=Epilogue.of(True, True, RELU))


def lookup_over(connection, records):
    store, run = Store(connection), runs.begin_run(connection, {})
    with connection.transaction():
        for machine, workload, trial in records:
            store.add_trial(store.add_kernel(machine, workload.line), run, trial)
    return Lookup(store, MACHINE)


def record(workload, **knobs):
    space = spaces_for(workload, MACHINE)[0]
    return MACHINE, workload, timed(space.refit(space.default.knobs | knobs), 0.9)


def test_own_record_then_a_variants_then_a_neighbours_then_the_default(connection):
    def chosen(*records):
        choice = lookup_over(connection, records).choose(FUSED)
        return choice.source, choice.schedule.knobs["unroll"], choice.source_workload

    neighbour, far = replace(LARGE, filters=256), Conv2d(64, 3, (200, 200), 8, (1, 1))
    assert chosen(record(far, unroll=1)) == ("default", 4, None)
    assert chosen(record(neighbour, unroll=2)) == ("borrowed", 2, neighbour)
    assert chosen(record(LARGE, unroll=1)) == ("tuned", 1, LARGE)
    assert chosen(record(FUSED, unroll=2)) == ("tuned", 2, None)


def test_a_variant_whose_winner_needs_nchw_still_tunes_the_blocked_kernel(connection):
    blocked = replace(WIDE_POINTWISE, layouts=("nchwc", "nchwc"))
    winner = PointwiseConv2d(WIDE_POINTWISE, MACHINE).default
    lookup = lookup_over(connection, [(MACHINE, WIDE_POINTWISE, timed(winner, 0.5))])
    assert lookup.choose(WIDE_POINTWISE).schedule == winner
    choice = lookup.choose(blocked)
    assert (choice.source, choice.schedule) == ("tuned", default_of(blocked))
    choice = lookup_over(connection, [record(WIDE_POINTWISE, unroll=2)]).choose(blocked)
    assert (choice.source, choice.schedule.knobs["unroll"]) == ("tuned", 2)


def test_a_borrowed_winograd_keeps_its_size_and_sheds_a_poor_register_tile(connection):
    machine, neighbour = MACHINE.allowing(Precision()), replace(LARGE, image=(56, 56))
    lent = spaces_for(neighbour, machine)[1].refit(
        {"output_tile": 2, "tile_pixels": 8, "tile_vectors": 1}
    )
    store = lookup_over(connection, [(machine, neighbour, timed(lent, 0.5))]).store
    choice = Lookup(store, machine).choose(LARGE)
    assert (choice.source, choice.schedule.knobs["output_tile"]) == ("borrowed", 2)
    assert choice.schedule.knobs["tile_vectors"] > 1


def test_a_bad_neighbour_loses_to_the_default(connection):
    bad = record(replace(LARGE, filters=256), tile_pixels=2, tile_vectors=6, pixel_span=1)
    assert lookup_over(connection, [bad]).choose(LARGE).source == "default"


def test_an_older_template_version_is_stale(connection, monkeypatch):
    lookup = lookup_over(connection, [record(LARGE, unroll=1)])
    monkeypatch.setattr(DirectConv2d, "version", DirectConv2d.version + 1)
    for workload in (LARGE, FUSED):
        choice = lookup.choose(workload)
        assert (choice.source, choice.schedule) == ("stale", default_of(workload))


def test_record_order_and_unrelated_records_change_nothing():
    kernels = [kernel.workload for kernel in read_kernel_list(RESNET50)]
    # The ratios are equal, so that only a rule can break the ties.
    records = [(MACHINE, w, timed(s, 0.9)) for w in kernels[::2] for s in some_schedules(w, 3)]
    records += [record(w, unroll=unroll) for w in kernels[::4] for unroll in (1, 2)]
    elsewhere = [replace(MACHINE, threads=1), replace(MACHINE, device=CPUS["avx512"])]
    unrelated = [(m, w, timed(default_of(w, m), 0.1)) for m in elsewhere for w in kernels]
    unrelated += [record(Dense(1, 196, 256, 1024)), record(Conv2d(128, 5, (3, 3), 7, (2, 2)))]
    outcomes = []
    for seed, extra in enumerate([[], [], unrelated]):
        shuffled = random.Random(seed).sample(records + extra, len(records + extra))
        with closing(Connection(Path(f"{seed}.db"), create=True)) as connection:
            choices = map(lookup_over(connection, shuffled).choose, kernels)
            outcomes.append([(choice.source, choice.schedule) for choice in choices])
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert {source for source, _ in outcomes[0]} >= {"tuned", "borrowed"}

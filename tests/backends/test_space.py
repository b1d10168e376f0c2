import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched.backends.registry import spaces_for
from autosched.devices.machine import Machine
from tests.support import CPUS, convolutions, pointwise_convolutions

machines = st.builds(Machine, st.sampled_from(list(CPUS.values())), st.sampled_from([1, 2, 7, 64]))


@settings(max_examples=150)
@given(convolutions() | convolutions() | pointwise_convolutions(), machines)
def test_every_way_to_get_a_point_stays_in_the_space(conv, machine):
    rng = np.random.default_rng(0)
    for space in spaces_for(conv, machine):
        assert space.default in space
        sampled = space.sample(rng, 8)
        assert 0 < len(sampled) == len({tuple(point) for point in sampled})
        neighbours = space.neighbours(space.default)
        for point in (*sampled, *space.mutate(rng, sampled, 8), *neighbours):
            assert space.schedule(point) in space
        changed = (neighbours != space.points([space.default])).sum(axis=1)
        assert set(changed) <= {1, 2}


@given(convolutions(), convolutions(), machines, machines)
def test_any_schedule_refits_to_any_shape_and_device(source, target, machine, other):
    space, foreign = spaces_for(target, machine)[0], spaces_for(source, other)[0]
    (point,) = foreign.sample(np.random.default_rng(0), 1)
    refitted = space.refit(foreign.schedule(point).knobs)
    assert refitted in space
    assert space.refit(refitted.knobs) == refitted
    assert space.refit({"retired_knob": 3}) == space.default

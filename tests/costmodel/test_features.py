import numpy as np
from hypothesis import given

from autosched.backends.registry import spaces_for
from autosched.costmodel.feature_sets import ESTIMATED_GAIN, feature_set
from autosched.costmodel.features import featurize
from autosched.devices.precision import Precision
from tests.support import MACHINE, convolutions


@given(convolutions())
def test_features_are_finite_and_do_not_depend_on_the_batch(conv):
    spaces = spaces_for(conv, MACHINE.allowing(Precision()))
    for space in spaces:
        sampled = space.sample(np.random.default_rng(0), 20)
        table = featurize(space, np.vstack([space.points([space.default]), sampled]))
        assert table.shape == (1 + len(sampled), len(feature_set("cpu").names))
        assert np.isfinite(table).all()
        assert table[0, ESTIMATED_GAIN] == 1 or space is not spaces[0]
        np.testing.assert_array_equal(table[-1:], featurize(space, sampled[-1:]))

import numpy as np
import pytest

import autosched
from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.devices.host import local_machine
from autosched.measure.reference import random_tensors
from tests.support import SMALL, FakeRunner, run_tuner

TENSORS = random_tensors(SMALL)


def load(**options):
    return autosched.load_kernel(SMALL.line, TENSORS["weights"], threads=1, **options)


def test_says_where_its_schedule_came_from(connection, caplog, monkeypatch, tmp_path):
    assert load(db="absent.db").source == "default"
    assert "absent.db has no current record" in caplog.text
    assert not (tmp_path / "absent.db").exists()
    run_tuner(connection, {SMALL: 1}, FakeRunner(), trials=3)
    assert load().source == "default", "another device's record was used"
    run_tuner(connection, {SMALL: 1}, FakeRunner(local_machine(1)), trials=3)
    assert load().source == "tuned"
    monkeypatch.setattr(DirectConv2d, "version", DirectConv2d.version + 1)
    assert load().source == "stale"


def test_takes_any_float32_array_and_returns_a_new_one():
    conv, data = load(), TENSORS["data"]
    unaligned = np.zeros(data.size + 1, np.float32)[1:].reshape(data.shape)
    unaligned[:] = data
    read_only = np.broadcast_to(data, data.shape)
    results = [conv(x) for x in (data, unaligned, read_only, np.asfortranarray(data))]
    assert not conv(0 * data).any()
    for result in results:
        np.testing.assert_allclose(result, SMALL.reference(TENSORS), atol=1e-4)


def test_writes_into_a_given_array_and_sees_new_data():
    conv, data, out = load(), TENSORS["data"].copy(), np.empty(SMALL.output_shape, np.float32)
    for _ in range(2):
        assert conv(data, out=out) is out
        np.testing.assert_allclose(out, SMALL.reference(TENSORS | {"data": data}), atol=1e-4)
        data *= -1
    with pytest.raises(autosched.InputError, match="C-contiguous"):
        conv(data, out=np.asfortranarray(out))


def test_refuses_arrays_that_do_not_fit():
    with pytest.raises(autosched.InputError, match="weights has shape"):
        autosched.load_kernel(SMALL.line, TENSORS["weights"][1:])
    with pytest.raises(autosched.InputError, match="float64"):
        load()(TENSORS["data"].astype(float))

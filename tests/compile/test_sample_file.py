from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from autosched.compile.guard.sample_file import read_samples
from autosched.errors import InputError
from autosched.graph.onnx.file import load_model
from tests.models import Net

FILE = Path("samples.npz")
IMAGES = np.arange(12.0).reshape(2, 1, 2, 3)


def read():
    net = Net()
    image, rate = net.input(1, 2, 3), net.input(dtype=TensorProto.INT32)
    model = load_model(net.save(net.Mul(image, net.Cast(rate, to=TensorProto.FLOAT))), {})
    return [sample.inputs for sample in read_samples(FILE, model)]


@pytest.mark.parametrize(
    ("images", "rates"),
    [
        (IMAGES, [7, 8]),
        (IMAGES[:, 0], [7.0, 8.0]),
        (np.asfortranarray(IMAGES.astype(">f4")), [7, 8]),
        (IMAGES[0], 7),
        (IMAGES[:1].astype(np.uint8), [7]),
    ],
)
def test_samples_come_in_the_order_and_types_of_the_model(images, rates):
    np.savez_compressed(FILE, in1=rates, in0=images)
    samples = read()
    assert len(samples) == np.size(rates)
    for number, sample in enumerate(samples):
        image, rate = sample.values()
        np.testing.assert_array_equal(image, IMAGES[number].astype(np.float32), strict=True)
        np.testing.assert_array_equal(rate, np.int32(7 + number), strict=True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": IMAGES}, "holds 'arr_0', but the model's inputs are 'in0', 'in1'"),
        ({"in0": IMAGES.T, "in1": [1, 2]}, r"\(SAMPLES, 1, 2, 3\) for several"),
        ({"in0": IMAGES, "in1": [1]}, "2 of 'in0', 1 of 'in1'"),
        ({"in0": IMAGES[:0], "in1": []}, "at least one"),
        ({"in0": IMAGES, "in1": [1, 2.5]}, "int32 cannot hold"),
        ({"in0": IMAGES, "in1": [1, 2**40]}, "int32 cannot hold"),
        ({"in0": IMAGES * 1e300, "in1": [1, 2]}, "float32 cannot hold"),
        ({"in0": IMAGES, "in1": ["1", "2"]}, "cannot hold"),
        ({"in0": IMAGES, "in1": [{}, {}]}, "pickled objects, which are never loaded"),
    ],
)
def test_arrays_that_do_not_fit_the_model_are_named(arrays, message):
    np.savez(FILE, **arrays)
    with pytest.raises(InputError, match=message):
        read()


def test_a_file_that_is_absent_cut_or_damaged_is_named():
    with pytest.raises(InputError, match="No such file"):
        read()
    np.savez(FILE, in0=IMAGES, in1=[1, 2])
    whole = FILE.read_bytes()
    for content, message in ((whole[:200], "truncated"), (whole.replace(b"@", b"A"), "damaged")):
        FILE.write_bytes(content)
        with pytest.raises(InputError, match=message):
            read()

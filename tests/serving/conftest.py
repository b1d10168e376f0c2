import pytest

from tests.serving.support import cache_library, compiled, embedding_net


@pytest.fixture(scope="session")
def embedding(tmp_path_factory):
    """Returns a library for every core. Its ONNX file lies beside it."""
    path = embedding_net(tmp_path_factory.mktemp("embedding") / "model.onnx")
    compiled(path, path.with_suffix(".so"))
    return path.with_suffix(".so")


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    """Returns a library for one thread, with ranges of sizes."""
    path = tmp_path_factory.mktemp("decoder") / "model.so"
    cache_library(path)
    return path

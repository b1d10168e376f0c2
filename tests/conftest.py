from contextlib import closing
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from autosched.backends.cuda.local_gpus import detect_gpu
from autosched.db.connection import Connection
from tests.support import ROOT

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Keeps each test's DB and MLflow store out of the checkout."""
    monkeypatch.chdir(tmp_path)
    for name in ("AUTOSCHED_DB", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture
def connection(tmp_path):
    with closing(Connection(tmp_path / "kernels.db", create=True)) as opened:
        yield opened


@pytest.fixture
def fake_gpu(monkeypatch):
    """Puts the driver's test double in the place of the real one, for commands that a test runs."""
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests' / 'fake_gpu'}:{ROOT}", prepend=":")
    # Dask would ask NVML for more than its double has.
    monkeypatch.setenv("DASK_DISTRIBUTED__DIAGNOSTICS__NVML", "False")


@pytest.fixture
def fake_libraries(fake_gpu, monkeypatch):
    """Makes PyTorch on the CPU stand in for cuDNN and cuBLAS, beside the driver's double."""
    monkeypatch.setenv("FAKE_GPU_TORCH", "1")


@pytest.fixture
def no_tracker(monkeypatch, tmp_path_factory):
    """Makes logging fail at once, which saves each command from loading MLflow."""
    folder = tmp_path_factory.mktemp("no_tracker")
    (folder / "mlflow.py").write_text("raise ImportError(__name__)")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not detect_gpu(0):
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("torch") and not find_spec("torch"):
        pytest.skip("needs PyTorch, which the `gpu` extra brings")

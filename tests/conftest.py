from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from autosched.db.connection import Connection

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

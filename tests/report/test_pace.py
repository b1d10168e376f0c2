import pytest

from autosched.report import pace, tracking


def reserve_s(monkeypatch, sample_s, waiting=1.0):
    monkeypatch.setattr(pace, "_sample_seconds", lambda: sample_s)
    monkeypatch.setattr(pace, "_waiting_factor", lambda: waiting)
    return tracking.expected_seconds(23)


@pytest.mark.parametrize(
    ("sample_s", "waiting", "factor"), [(0.001, 1, 1), (0.008, 1, 2), (0.004, 2, 2), (0.008, 2, 4)]
)
def test_a_slow_or_busy_core_sets_more_aside_for_logging(monkeypatch, sample_s, waiting, factor):
    usual_s = reserve_s(monkeypatch, 0.004)
    assert reserve_s(monkeypatch, sample_s, waiting) == pytest.approx(factor * usual_s)

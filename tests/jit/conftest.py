import pytest

from jaxonehot._jit import step_history


@pytest.fixture
def small_histories(monkeypatch):
    """A table of 300 rows then has what one of 20 million has: long gaps, and three levels."""
    monkeypatch.setattr(step_history, "SWEPT_ROWS", 1)
    monkeypatch.setattr(step_history, "BLOCK", 16)

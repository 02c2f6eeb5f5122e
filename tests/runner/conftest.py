import warnings

import pytest

import ppl
from ppl.runner import run
from ppl.runner.storage import checkpoint


@pytest.fixture(autouse=True)
def short_runs_may_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ppl.SamplingWarning)
        yield


@pytest.fixture
def short_rounds(monkeypatch):
    """Rounds of a few iterations, each of them committed."""
    monkeypatch.setattr(run.Run, "_longest_round", lambda self, tune: 37)
    monkeypatch.setattr(checkpoint.Checkpoint, "due", lambda self: True)
    monkeypatch.setattr(checkpoint, "_sync", lambda path: None)

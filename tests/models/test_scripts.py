"""The scripts run, save their figures, and print numbers that agree with the exact ones."""

import importlib
import re

import numpy as np
import pytest

NUMBER = r"(-?\d[\d.]*)"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def main(name):
        monkeypatch.chdir(tmp_path)
        importlib.import_module(f"ppl.models.{name}").main()
        assert (tmp_path / "figures" / f"{name}.png").stat().st_size > 10_000
        return capsys.readouterr().out

    return main


def table(pattern, text):
    return np.array(re.findall(pattern.replace("#", NUMBER), text), float).T


@pytest.mark.parametrize(
    ("name", "count"),
    [("pi", 3), ("finite_chain", 1), ("autoregression", 6), ("mixture", 3), ("linear_fit", 3)],
)
def test_estimates_agree(run, name, count):
    mean, error, exact = table(r"# ± #(?:, exact)? +#", run(name))
    assert len(mean) == count
    assert (abs(mean - exact) < 4 * error).all()


def test_errors_fall_at_their_rates(run):
    slope, exact = table(r"e-\d+ +# +#", run("integration"))
    assert len(slope) == 12
    np.testing.assert_allclose(slope, exact, atol=0.08)  # Four standard errors of a slope from 40 repeats.

"""The scripts run, save their figures, and print numbers that agree with the exact ones."""

import importlib
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import ppl.models

NUMBER = r"(-?\d[\d.]*)"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def main(name, **options):
        monkeypatch.chdir(tmp_path)
        importlib.import_module(f"ppl.models.{name}").main(**options)
        assert min(figure.stat().st_size for figure in tmp_path.glob(f"figures/{name}*.png")) > 10_000
        return capsys.readouterr().out

    return main


def table(pattern, text):
    return np.array(re.findall(pattern.replace("#", NUMBER), text), float).T


ESTIMATES = {
    "pi": 3,
    "finite_chain": 1,
    "autoregression": 6,
    "mixture": 3,
    "linear_fit": 3,
    "change_point": 1,
}
RECOVERED = {
    "mediation": 3,
    "poststratification": 1,
    "change_point": 3,
    "gaussian_process": 1,
    "survival": 3,
    "varying_slopes": 4,
    "volatility": 3,
}


@pytest.mark.parametrize(("name", "count"), ESTIMATES.items())
def test_estimates_agree(run, name, count):
    mean, error, exact = table(r"# ± #(?:, exact(?:ly)?)? +#", run(name))
    assert len(mean) == count
    assert (abs(mean - exact) < 4 * error).all()


def test_errors_fall_at_their_rates(run):
    slope, exact = table(r"e-\d+ +# +#", run("integration"))
    assert len(slope) == 12
    np.testing.assert_allclose(slope, exact, atol=0.08)  # Four standard errors of a slope from 40 repeats.


@pytest.mark.parametrize(("name", "count"), RECOVERED.items())
def test_simulated_parameters_are_recovered(run, name, count):
    true, mean, low, high = table(r"# +# +# to +#", run(name))[:, :count]
    assert len(true) == count
    assert (abs(mean - true) < high - low).all()  # A 95% interval is four standard deviations wide.


@pytest.mark.slow
def test_leaving_groups_out_shows_what_leaving_rows_out_does_not(run):
    (by_row, by_clinic), (row_error, clinic_error) = table(r"gains # ± #", run("leave_groups_out"))
    assert abs(by_row) < 3 * row_error and by_clinic > 4 * clinic_error


def test_annealing_finds_the_ground_state(run):
    found, exact = table(r": +#", run("ground_state"))
    assert found == exact


def test_two_samplers_agree_on_the_ising_model(run):
    heat_bath, default, infinite = table(r": +#", run("ising"))
    assert default == pytest.approx(infinite, abs=0.005)  # The edge of the lattice adds a little disorder.
    assert heat_bath == pytest.approx(default, abs=0.01)


@pytest.mark.slow
def test_the_specific_heat_is_exact(run):
    text = run("phase_transition")
    mean, error, exact = table(r"# ± # +# +[\d.]+ ±", text)
    assert len(mean) == 4 and (abs(mean - exact) < 4 * error).all()
    (crossing,), (critical,) = table(r"cross at beta = #;.* = #\.", text)
    # The cumulants' difference has an error of 0.0014 and a slope of about 5.
    assert abs(crossing - critical) < 4 * 0.0014 / 5


@pytest.mark.slow
def test_the_potts_walker_crosses_between_the_phases(run):
    text = run("first_order")
    (trips,) = table("Round trips: #", text)
    (balanced,), (critical,) = table(r"beta = #;.* is #\.", text)
    # The shift is about log(Q) / (latent heat * sites).
    assert trips >= 20 and 0 < critical - balanced < 0.01


@pytest.mark.slow
def test_the_prior_mends_most_wrong_labels(run):
    ((fitted,), (nearest,)) = table(r"wrong labels: #%.*: #%", run("segmentation"))
    assert fitted < nearest / 3


@pytest.mark.slow
def test_the_helicity_modulus_meets_the_universal_jump_above_the_transition(run):
    _, crossings = table(r"\n *# +#", run("helicity"))
    assert len(crossings) == 3 and (np.diff([*crossings, 0.893]) < 0).all() and crossings[0] < 1.05


@pytest.mark.slow
@pytest.mark.filterwarnings("error::ppl.SamplingWarning")
def test_the_overlap_of_a_cold_glass_is_large_and_falls_slowly_with_size(run):
    _, _, squares, errors = table(r"\n *# +# +# ± #", run("spin_glass", share=0.2))
    assert len(squares) == 3 and (squares > 0.2).all() and (np.diff(squares) < 3 * errors[1:]).all()


def test_every_script_is_run():
    scripts = {module.name for module in pkgutil.iter_modules(ppl.models.__path__)} - {"figures", "recovery"}
    assert scripts == {
        *ESTIMATES,
        *RECOVERED,
        *re.findall(r'run\("(\w+)"', Path(__file__).read_text("utf-8")),
    }

"""A checkpoint outlives processors and releases, and still tells one model from another."""

import dataclasses
import shutil
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import run_models
import stored_runs
from run_models import INPUTS, Walk, assert_same, gamma, groups
from stored_runs import DAYS, RUNS, SETTINGS, X, Y, ising, line, survey

import ppl
from ppl.distributions import supports
from ppl.engine import assignment
from ppl.runner.storage import checkpoint, identity, probes

STORED = Path(stored_runs.__file__).parent / "runner" / "release_0_1"
FINISHED = [name for name in RUNS if name != "warming"]


def resume(name, tmp_path, model=None, **changes):
    if not (tmp_path / name).exists():
        shutil.copytree(STORED / name, tmp_path / name)
    own, options = RUNS[name]
    return ppl.sample(model or own(), checkpoint=tmp_path / name, **SETTINGS | options | changes)


def assert_begins_with(longer, shorter):
    for group in ("posterior", "sample_stats"):
        for name, old in groups(shorter)[group].items():
            assert np.array_equal(longer[group][name][:, : old.shape[1]], old, equal_nan=True), name


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(identity, "source_digest", lambda: "a later release")


@pytest.mark.parametrize("name", FINISHED)
def test_what_0_1_stored_opens_whole(name, tmp_path):
    saved = az.from_netcdf(str(STORED / f"{name}.nc"))
    assert_same(saved, ppl.read_checkpoint(STORED / name), leaving=INPUTS)
    assert_same(saved, resume(name, tmp_path), leaving=INPUTS[1:])


@pytest.mark.parametrize("name", ["nuts", "slice", "tempering"])
def test_results_of_0_1_serve_predict(name):
    saved = az.from_netcdf(str(STORED / f"{name}.nc"))
    y = ppl.predict(RUNS[name][0](), saved, seed=1).posterior_predictive.y
    assert y.shape == (2, 20, 12) and np.corrcoef(y.mean(["chain", "draw"]), Y)[0, 1] > 0.6


@pytest.mark.parametrize("name", RUNS)
def test_runs_of_0_1_go_on(name, tmp_path):
    with pytest.warns(ppl.SamplingWarning, match="after a new warm-up"):
        longer = resume(name, tmp_path, draws=40)
    assert longer.attrs["rewarmed_at"] == [20 * (name in FINISHED)] and longer.posterior.sizes["draw"] == 40
    if name in FINISHED:
        assert_begins_with(longer, ppl.read_checkpoint(STORED / name))
    assert_same(longer, ppl.read_checkpoint(tmp_path / name), leaving=INPUTS)
    longest = resume(name, tmp_path, draws=1500)
    assert_begins_with(longest, longer)
    assert longest.attrs["rewarmed_at"] == longer.attrs["rewarmed_at"]
    if name == "field":
        magnetisation = (longest.posterior_mean.s @ longest.posterior_mean.s_value).mean(
            ["s_dim_0", "s_dim_1"]
        )
        assert np.allclose(magnetisation, longest.posterior.m.mean("draw"))
    if name == "slice":
        grid_a, sigma = np.meshgrid(np.linspace(-2, 5, 400), np.linspace(0.1, 4, 400))
        squares = ((Y - 1 - grid_a[..., None] * X) ** 2).sum(-1)
        weights = np.exp(-squares / (2 * sigma**2) - grid_a**2 / 18 - sigma**2 / 8) / sigma**12
        found = ppl.expectation(longest, "sigma")
        assert abs(found.mean - np.average(sigma, weights=weights)) < 4.5 * found.mcse


@pytest.mark.parametrize(
    ("name", "model", "changes", "words"),
    [
        ("nuts", lambda: survey(x=X + 1e-4), {}, "log-density was"),
        ("warming", lambda: survey(y=Y + 1e-4), {}, "log-density was"),
        ("nuts", lambda: survey(cut=1.5), {}, "what 'large' is computed from"),
        ("nuts", lambda: survey(days=DAYS[::-1]), {}, "labels of dimension 'day'"),
        ("nuts", survey, {"sampler": ppl.samplers.NUTS(target_accept=0.97)}, "other samplers"),
        ("slice", line, {"sampler": None}, "other samplers"),
        ("slice", line, {"thin": 3}, "thin=2, not 3"),
        ("field", lambda: ising(0.26), {}, "log-density was"),
    ],
)
def test_runs_of_0_1_refuse_another_call(name, model, changes, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        resume(name, tmp_path, model(), **changes)


def test_a_run_of_0_1_goes_on_under_another_default_sampler(tmp_path, monkeypatch):
    monkeypatch.setitem(assignment.DEFAULTS, "continuous", "slice")
    assert_begins_with(resume("nuts", tmp_path, draws=30), ppl.read_checkpoint(STORED / "nuts"))


def rounded_otherwise(values):
    directions = np.random.default_rng(0).choice([-np.inf, np.inf], values.shape).astype(values.dtype)
    return np.nextafter(values, directions)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_another_processor_and_another_unit_of_time_resume(dtype, tmp_path):
    x, y, options = X.astype(dtype), Y.astype(dtype), SETTINGS | {"checkpoint": tmp_path}
    first = ppl.sample(survey(x, y), **options)
    other = survey(rounded_otherwise(x), rounded_otherwise(y), DAYS.astype("datetime64[us]"))
    longer = ppl.sample(other, **options | {"draws": 30})
    assert_begins_with(longer, first)
    assert "rewarmed_at" not in longer.attrs
    if dtype is np.float64:
        resume("nuts", tmp_path, other)


@pytest.mark.parametrize("later", [False, True])
def test_small_real_changes_are_refused(later, upgrade, tmp_path):
    options = SETTINGS | {"checkpoint": tmp_path, "draws": 200}
    ppl.sample(survey(), **options)
    if later:
        upgrade()
    one_row = 1e-7 * (np.arange(12) == 5)
    for model in (survey(x=X + one_row), survey(y=Y + one_row), survey(cut=1.05), survey(days=DAYS + 1000)):
        with pytest.raises(ValueError, match=r"another model|other data"):
            ppl.sample(model, **options)
    with pytest.raises(ValueError, match="other samplers"):
        ppl.sample(survey(), ppl.samplers.NUTS(target_accept=0.97), **options)
    ppl.sample(survey(), "nuts", **options)


def test_a_sketch_sees_one_row_in_a_million_and_two_rows_swapped():
    values = np.random.default_rng(0).normal(size=10**6)
    stored, changed, swapped = probes.sketch(values), values.copy(), values.copy()
    changed[123_456] += 1e-6
    swapped[[7, 8]] = values[[8, 7]]
    assert probes.matches(stored, rounded_otherwise(values))
    assert not probes.matches(stored, changed) and not probes.matches(stored, swapped)


def test_a_frame_inside_a_derived_quantity_is_noticed(tmp_path):
    @ppl.model
    def priced(table):
        x = ppl.prior("x", ppl.Normal(0, 1))
        ppl.derived("cost", ppl.external(lambda x, table: x * table.price.sum())(x, table))

    ppl.sample(priced(pd.DataFrame({"price": [1.0, 2.0]})), checkpoint=tmp_path, **SETTINGS)
    with pytest.raises(ValueError, match="what 'cost' is computed from"):
        ppl.sample(priced(pd.DataFrame({"price": [1.0, 2.5]})), checkpoint=tmp_path, **SETTINGS)


def test_a_large_field_is_probed_by_compiled_code(upgrade, tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "_LARGE_FIELD", 10)
    ppl.sample(ising(), checkpoint=tmp_path, **SETTINGS)
    upgrade()
    with pytest.raises(ValueError, match="what 'H' is computed from"):
        ppl.sample(ising(0.2501), checkpoint=tmp_path, **SETTINGS)
    ppl.sample(ising(), checkpoint=tmp_path, **SETTINGS)


def rename_class(patch):
    patch.delattr(run_models, "Walk")
    return type("Stroll", (Walk,), {})()


def rename_state(patch):
    init = Walk.init
    patch.setattr(Walk, "init", lambda *args: init(*args) | {"momentum": 0.0})


def change_statistics(patch):
    step = Walk.step
    patch.setattr(Walk, "stats", {"moved": bool})
    patch.setattr(Walk, "step", lambda *args: (step(*args)[0], {"moved": True}))


def drop_statistics(patch):
    step = Walk.step
    patch.setattr(Walk, "stats", {})
    patch.setattr(Walk, "step", lambda *args: (step(*args)[0], {}))


def change_transform(patch):
    constrain, unconstrain = supports.Interval.constrain, supports.Interval.unconstrain
    patch.setattr(supports.Interval, "constrain", lambda self, free: constrain(self, free + 1))
    patch.setattr(supports.Interval, "unconstrain", lambda self, x: unconstrain(self, x) - 1)


@pytest.mark.parametrize(
    "change", [rename_class, rename_state, change_statistics, drop_statistics, change_transform]
)
def test_a_state_that_cannot_be_restored_gives_way_to_a_new_warm_up(change, tmp_path):
    options = SETTINGS | {"checkpoint": tmp_path, "save_warmup": True, "average": "x", "keep": "x"}
    first = ppl.sample(gamma(), Walk(), **options)
    with pytest.MonkeyPatch.context() as patch:
        longer = ppl.sample(gamma(), change(patch) or Walk(), **options | {"draws": 50})
    assert_begins_with(longer, first)
    assert longer.attrs["rewarmed_at"] == [20] and longer.sample_stats.sizes["draw"] == 50
    assert np.allclose(longer.posterior_mean.x, longer.posterior.x.mean("draw"))
    assert_same(longer, ppl.read_checkpoint(tmp_path), leaving=INPUTS)


class Still(ppl.Sampler):
    def step(self, target, state, rng, tune):
        return state, {}


def test_a_new_warm_up_starts_at_the_stored_values(upgrade, tmp_path):
    options = SETTINGS | {"checkpoint": tmp_path, "sampler": Still()}
    ppl.sample(survey(), **options)
    upgrade()
    draws = ppl.sample(survey(), **options | {"draws": 21}).posterior
    assert all(np.allclose(x[:, 19], x[:, 20], atol=1e-6) for x in draws.values())


def test_other_defaults_and_renamed_settings_and_fields_resume(tmp_path, monkeypatch):
    first = ppl.sample(line(), checkpoint=tmp_path / "default", **SETTINGS)
    stored = checkpoint.Checkpoint(tmp_path / "default")
    stored.state["position"]["iterations"] = stored.state["position"].pop("drawn")
    stored.commit(stored.state)
    monkeypatch.setitem(assignment.DEFAULTS, "continuous", "slice")
    assert_begins_with(ppl.sample(line(), checkpoint=tmp_path / "default", **SETTINGS | {"draws": 30}), first)

    for draws, setting in ((20, "size"), (30, "scale")):
        kind = dataclasses.make_dataclass("Tuned", [(setting, float, 1.0)], bases=(Walk,), frozen=True)
        idata = ppl.sample(
            gamma(), kind(0.0, 2.0), checkpoint=tmp_path / "own", **SETTINGS | {"draws": draws}
        )
    assert idata.attrs["rewarmed_at"] == [20]

"""Masks and labelled arrays as users hold them: taken as they are meant, or refused."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import ppl
from ppl import Normal

SITES, YEARS = ["a", "b", "c"], [2020, 2021, 2022]
DIMS = {"site": SITES, "year": YEARS}
GRID = xr.DataArray(np.arange(9.0).reshape(3, 3), DIMS)
FRAME = pd.DataFrame(GRID.values, SITES, YEARS)
COLUMN = pd.Series([1.0, 2.0, 4.0], SITES)
COV = pd.DataFrame(np.diag([1.0, 2.0, 3.0]), SITES, SITES)
POINT = {"grid": GRID.values / 7, "effect": np.array([0.1, 0.5, 0.9])}


@ppl.model
def using(use, data):
    use(ppl.prior("grid", Normal(), dims=DIMS), ppl.prior("effect", Normal(), dims="site"), data)


def observe(dist, data=None, dims=None):
    ppl.likelihood("y", dist, np.ones(dist.shape) if data is None else data, dims=dims)


MATRIX_USES = {
    "likelihood with dims": lambda g, e, d: observe(Normal(0, np.arange(1, 4)), d, ("site", "year")),
    "likelihood of a variable": lambda g, e, d: observe(Normal(2 * g + 1, 1), d),
    "operand": lambda g, e, d: observe(Normal(g * d)),
    "operand of an expression": lambda g, e, d: observe(Normal(np.exp(-g) - d)),
    "constant": lambda g, e, d: observe(Normal(ppl.constant(d) * g)),
    "beside a new axis": lambda g, e, d: observe(Normal(e[:, None] + d)),
    "where": lambda g, e, d: observe(Normal(np.where(d > 2, g, 0))),
    "parameter": lambda g, e, d: observe(Normal(g, d + 1)),
    "inner parameter": lambda g, e, d: observe(ppl.Truncated(Normal(d), 0), dims=("site", "year")),
    "logp": lambda g, e, d: ppl.factor("f", Normal(g).logp(d)),
    "mask": lambda g, e, d: observe(Normal(g[d > 2])),
    "transposed variable": lambda g, e, d: observe(Normal(g.T * d.T)),
    "product": lambda g, e, d: observe(Normal(e @ d)),
}
VECTOR_USES = {
    "likelihood with dims": lambda g, e, d: observe(Normal(), d, "site"),
    "likelihood of a variable": lambda g, e, d: observe(Normal(e), d),
    "operand": lambda g, e, d: observe(Normal(e * d)),
    "column of a variable": lambda g, e, d: observe(Normal(g[:, 0] * d)),
    "parameter": lambda g, e, d: observe(Normal(d), dims="site"),
    "mean vector": lambda g, e, d: observe(ppl.MvNormal(d, COV)),
    "weights": lambda g, e, d: observe(ppl.Mixture(d / 7, Normal(e))),
    "mask": lambda g, e, d: observe(Normal(e[d > 1])),
    "product": lambda g, e, d: observe(Normal(e @ d)),
}


@pytest.mark.parametrize("data", [GRID, FRAME], ids=["xarray", "pandas"])
@pytest.mark.parametrize("use", MATRIX_USES.values(), ids=MATRIX_USES)
def test_a_matrix_is_never_taken_against_its_labels(use, data):
    assert using(use, data).terms == using(use, data.to_numpy()).terms
    for wrong in (data.T, data[::-1]):
        with pytest.raises(ValueError, match="to take data by position"):
            using(use, wrong)


@pytest.mark.parametrize("data", [COLUMN, COLUMN.rename_axis("site").to_xarray()], ids=["pandas", "xarray"])
@pytest.mark.parametrize("use", VECTOR_USES.values(), ids=VECTOR_USES)
def test_a_vector_is_never_taken_against_its_labels(use, data):
    assert using(use, data).terms == using(use, data.to_numpy()).terms
    with pytest.raises(ValueError, match=r"has the label [ac] at position 0"):
        using(use, data[::-1])


@pytest.mark.parametrize(
    "use",
    [
        lambda g, e, _: g * COLUMN,  # Sites would run along the years.
        lambda g, e, _: g * xr.DataArray(np.ones(3), dims="site"),
        lambda g, e, _: g * xr.DataArray(np.ones((3, 3)), dims=("year", "site")),
        lambda g, e, _: e * pd.Series(1.0, ["a", "c", "d"]),
        lambda g, e, _: g[0] * pd.Series(1.0, YEARS[::-1]),
        lambda g, e, _: ppl.constant(FRAME.T.iloc[:, ::-1]) @ e,
        lambda g, e, _: ppl.prior("p", Normal(COLUMN[::-1]), dims="site"),
        lambda g, e, _: ppl.prior("p", ppl.MvNormal(0, COV.iloc[::-1, ::-1]), dims="site"),
        lambda g, e, _: ppl.derived("d", e.sum() * ppl.constant(GRID.T), dims=("site", "year")),
        lambda g, e, _: ppl.field(
            "x", ppl.Lattice((3, 3), periodic=True), observed=GRID.T * 0 + 1, dims=DIMS
        ),
        lambda g, e, _: ppl.field("x", ppl.Graph(3, nodes=SITES), observed=COLUMN[::-1] * 0 + 1),
        lambda g, e, _: ppl.field("x", ppl.Graph(3, nodes=SITES[::-1]), dims="site"),
        lambda g, e, _: ppl.prior("x", ppl.ICAR(ppl.Graph(3, [(0, 1)], nodes=SITES[::-1])), dims="site"),
        lambda g, e, _: ppl.Graph.from_sparse(1 - COV.clip(0, 1).iloc[:, ::-1]),
    ],
)
def test_other_misalignments(use):
    with pytest.raises(ValueError, match="to take data by position"):
        using(use, None)


def test_given_values_are_checked_too():
    model = using(lambda *_: None, None)
    assert model.log_density(POINT | {"grid": GRID / 7}) == model.log_density(POINT)
    for wrong in ({"grid": GRID.T}, {"effect": COLUMN[::-1]}):
        with pytest.raises(ValueError, match=r"The value of '\w+' in init"):
            ppl.sample(model, init=wrong)


def test_rows_and_lags_are_taken_in_order():
    rows = pd.DataFrame({"x": [3.0, 1.0, 2.0], "y": [1.0, 0.0, 5.0]}).sort_values("x")
    series = pd.Series([1.0, 3.0, 2.0, 5.0], pd.date_range("2020", periods=4))

    def use(g, e, plain):
        x, y, before, after = (
            a.to_numpy() if plain else a for a in (rows.x, rows.y, series[:-1], series[1:])
        )
        ppl.likelihood("y", Normal(e * x), y, dims={"row": 3})
        ppl.likelihood("z", Normal(e[0] * before), after)
        ppl.likelihood("w", Normal(g * (np.ones(3) if plain else pd.Series(np.ones(3)))), GRID)

    assert using(use, False).log_density(POINT) == using(use, True).log_density(POINT)


ROWS = pd.DataFrame({"x": [3.0, 1.0, 2.0, 0.0], "y": [1.0, 0.0, 5.0, 2.0]})
DAYS = pd.date_range("2020", periods=5)


@ppl.model
def regression(x, y, labels):
    noise = ppl.prior("noise", Normal(), dims={"obs": labels})
    ppl.likelihood("y", Normal(ppl.derived("mean", noise * x, dims="obs")), y, dims="obs")


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (ROWS.sort_values("x"), np.arange(4)),
        (ROWS.sort_values("x"), [2, 0, 3, 1]),
        (ROWS.sort_values("x").to_xarray(), np.arange(4)),
        (ROWS[ROWS.y > 0], np.arange(3)),
        (ROWS.rename_axis("obs"), list("abcd")),  # Codes for names.
        (ROWS.rename_axis("obs")[1:], np.arange(3)),
        (ROWS.set_axis(DAYS[:-1]), DAYS[1:]),  # A lag.
        (ROWS.set_axis(["a", "b", "c", "const"]), ["a", "b", "c", "intercept"]),
    ],
)
def test_a_frame_need_not_have_its_dimensions_labels(rows, labels):
    assert regression(rows.x, rows.y, labels).terms == regression(rows.x.values, rows.y.values, labels).terms


@pytest.mark.parametrize(
    ("x", "labels"),
    [
        (ROWS.x.sort_values(), np.arange(4)),  # y is in another order.
        (ROWS.x.rename_axis("obs")[::-1], np.arange(4)),
        (ROWS.x.set_axis(list("bcde")), list("abcd")),
        (ROWS.x.set_axis(DAYS.delete(2)), DAYS[1:]),
        (xr.DataArray(ROWS.x.values, {"obs": DAYS[:-1]}), DAYS[1:]),
    ],
)
def test_a_column_that_is_out_of_step_is_refused(x, labels):
    with pytest.raises(ValueError, match="to take data by position"):
        regression(x, ROWS.y.sort_values(), labels)


B, KEEP = ppl.constant([10, 20, 30, 40]), [True, False, True, False]
GAPPED = pd.Series([True, None, True, False])


@pytest.mark.parametrize(
    "mask",
    [
        GAPPED.fillna(False),
        GAPPED.astype("boolean").fillna(False),
        np.array(list(np.array(KEEP)), object),
        pd.Categorical(KEEP),
        pl.Series(KEEP),
        xr.DataArray(np.array(KEEP, object)),
        KEEP,
    ],
)
def test_masks_of_any_type(mask):
    assert np.asarray(B[mask]).tolist() == [10, 30]
    assert np.asarray(np.where(~ppl.constant(mask), 0, B)).tolist() == [10, 0, 30, 0]


@pytest.mark.parametrize(
    "mask",
    [
        GAPPED,
        GAPPED.fillna(0),
        GAPPED.astype("boolean"),
        pl.Series([True, None]),
        [True, 0, True, 0],
        np.array(KEEP, float),
    ],
)
def test_unclear_masks_are_refused(mask):
    with pytest.raises(IndexError, match=r"astype\(bool\)"):
        B[mask]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.round(x, 1),
        lambda x: np.round(100 * x, decimals=-1),
        lambda x: np.diff(x > 0),
        np.linalg.diagonal,
        np.linalg.trace,
    ],
)
def test_functions_that_have_a_near_namesake(function):
    x = np.random.default_rng(0).normal(size=(3, 3, 3))
    np.testing.assert_allclose(np.asarray(function(ppl.constant(x)), float), function(x))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda g, e, _: Normal(GRID * g), r"ppl.constant\(data\) for an xarray DataArray"),
        (lambda g, e, _: ppl.derived("d", g, dims={"site", "year"}), "has no order"),
        (lambda g, e, _: e * 1j, r"is complex. Use its .real"),
        (lambda g, e, _: e * pd.date_range("2020", periods=3), "Count time in a unit"),
        (lambda g, e, _: np.take(e, [True, False, True]), r"Write x\[mask\]"),
        (lambda g, e, _: observe(Normal(), [np.ma.masked_equal([1, -9], -9)] * 2), "mask would be lost"),
        (
            lambda g, e, _: observe(
                ppl.Recursive(Normal, lambda _, y: y, 0.0), np.ma.masked_equal([1, 2, -9], -9)
            ),
            "a gap at row 2",
        ),
    ],
)
def test_advice(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        using(use, None)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda frame, beta: frame[["a", "b"]] @ beta,
        lambda frame, beta: frame.dot(beta),
        lambda frame, beta: np.stack([row @ beta for _, row in frame.iterrows()]),
        lambda frame, beta: pl.DataFrame(frame.to_dict("list")) @ beta,
        lambda frame, beta: pl.Series(frame.a.tolist()) * beta[0] + pl.Series(frame.b.tolist()) * beta[1],
    ],
)
def test_a_frame_on_the_left_of_a_variable(spelling):
    frame, own = pd.DataFrame({"a": [1.0, 2, 3], "b": [0.5, -1, 4]}), pd.DataFrame.__matmul__

    @ppl.model
    def model():
        beta = ppl.prior("beta", ppl.Flat(), dims={"predictor": ["a", "b"]})
        ppl.factor("f", (spelling(frame, beta) * (frame @ [1, 1]).to_numpy()).sum())

    assert model().log_density({"beta": [2, 3]}) == pytest.approx((frame @ [2, 3]) @ (frame @ [1, 1]))
    assert pd.DataFrame.__matmul__ is own


def test_a_frame_with_its_columns_in_another_order_is_refused():
    @ppl.model
    def model():
        pd.DataFrame({"b": [1.0, 2], "a": [3, 4]}) @ ppl.prior(
            "beta", ppl.Flat(), dims={"predictor": ["a", "b"]}
        )

    with pytest.raises(ValueError, match="has the label b at position 0"):
        model()


def test_labels_survive_elementwise_arithmetic():
    @ppl.model
    def model():
        z = ppl.prior("z", ppl.Flat(), dims={"county": ["x", "y", "w"], "term": ["one", "two"]})
        scale = ppl.prior("scale", ppl.Flat(), dims="term")
        effects = 1 + np.exp(scale) * np.where(z > 0, z, 2 * z)
        ppl.factor("f", effects.sel(county=["w", "x", "w"], term="two") * [1, 10, 100])

    z = np.array([[1, -2], [3, 4], [5, 6.0]])
    assert model().log_density({"z": z, "scale": np.log([7, 2])}) == pytest.approx(101 * 13 + 10 * -7)

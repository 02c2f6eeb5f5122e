"""Labels mean the same whichever type holds them: in `.sel`, in `predict`, and after a trip through netCDF."""

import datetime as dt
import zoneinfo

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ppl
from ppl.expressions.numpy_api.labels import canonical_labels

SHOPS, WEEKS = np.array(["a", "b", "c"]), np.arange(1, 4)
DAYS = pd.date_range("2020-03-28", periods=3)
LONDON = DAYS.tz_localize("Europe/London")
BIG = 2**60 + 256 * np.arange(3) + [0, -255, -510]


def paired(second):
    return list(zip(SHOPS.tolist(), second))


SAME = {
    "numpy scalars in tuples": (paired([1, 2, 3]), list(zip(SHOPS, WEEKS))),
    "floats in tuples": (paired(WEEKS), paired(WEEKS.astype(np.float32))),
    "a multi-index": (pd.MultiIndex.from_arrays([SHOPS, WEEKS]), paired([1.0, 2.0, 3.0])),
    "bytes in tuples": (list(zip(SHOPS.astype("S"), WEEKS)), paired(WEEKS)),
    "booleans in tuples": (paired([True, False, True]), paired(WEEKS != 2)),
    "dates in tuples": (paired(DAYS), paired(DAYS.values.astype("M8[D]"))),
    "Python's dates in tuples": (paired(DAYS.date), paired(DAYS.to_pydatetime())),
    "zones in tuples": (
        paired(LONDON),
        paired(LONDON.tz_convert(zoneinfo.ZoneInfo("Asia/Tokyo")).to_pydatetime()),
    ),
    "durations in tuples": (paired(DAYS - DAYS[0]), paired([dt.timedelta(k) for k in range(3)])),
    "floats": (WEEKS, WEEKS * 1.0),
    "single precision": (WEEKS / 7, (WEEKS / 7).astype(np.float32)),
    "unsigned": (BIG, BIG.astype(np.uint64)),
    "huge": ([2**70 + k for k in range(3)], pd.Series([2**70 + k for k in range(3)])),
    "bytes": (SHOPS, SHOPS.astype("S")),
    "bytes as objects": (pd.Series([b"a", b"b", b"c"]), pd.Categorical(SHOPS)),
    "units": (DAYS.as_unit("ns"), DAYS.values.astype("M8[D]")),
    "Python's dates": (DAYS.date, DAYS),
    "zones": (LONDON, LONDON.tz_convert("Asia/Tokyo")),
    "durations": (WEEKS.astype("m8[D]").astype("m8[s]"), pd.to_timedelta(WEEKS * 24, unit="h")),
}
DIFFERENT = {
    "rounded integers": (BIG, BIG.astype(float)),
    "rounded in tuples": (paired(BIG), paired(BIG.astype(float))),
    "rounded to single precision": (2**24 + np.arange(3), (2**24 + np.arange(3)).astype(np.float32)),
    "text for numbers": (WEEKS, ["1", "2", "3"]),
    "text in tuples": (paired(WEEKS), paired("123")),
    "a mask": (np.arange(3), [True, False]),
    "a lost zone": (LONDON, LONDON.tz_convert(None)),
    "rounding error": ([0.1, 0.2, 0.3], [0.1, 0.2, 0.1 + 0.2]),
}


@ppl.model
def groups(labels, rows=None):
    effect = ppl.prior("effect", ppl.Normal(0, 1), dims={"group": labels})
    ppl.likelihood("y", ppl.Normal(effect if rows is None else effect.sel(group=rows), 1e-9), None)


def fit(labels):
    """A result in which the effects are 10, 20 and 30."""
    coords = {"chain": [0], "draw": [0], "group": groups(labels).dimensions.labels["group"]}
    posterior = xr.Dataset({"effect": (tuple(coords), [[[10.0, 20.0, 30.0]]])}, coords)
    return xr.DataTree.from_dict({"posterior": posterior})


def predicted(model, idata):
    return (
        ppl.predict(model, idata, reuse="effect", seed=1)["posterior_predictive"]["y"].values.ravel().round()
    )


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("case", SAME)
def test_the_same_labels_in_other_types(case, swap, tmp_path):
    one, other = SAME[case][:: -1 if swap else 1]
    assert case == "single precision" or canonical_labels(one) == canonical_labels(other)
    fit(one).to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "fit.nc", engine="h5netcdf", decode_timedelta=True) as idata:
        assert predicted(groups(other[::-1]), idata).tolist() == [30, 20, 10]
        assert predicted(groups(one, other[::-1]), idata).tolist() == [30, 20, 10]


@pytest.mark.parametrize("case", DIFFERENT)
def test_labels_that_only_look_alike_are_refused(case):
    one, other = DIFFERENT[case]
    with pytest.raises(KeyError, match="is not a label"):
        groups(one, other)
    with pytest.raises(ValueError, match=r"same kind|only by rounding"):
        predicted(groups(pd.Series(list(other)).drop_duplicates()), fit(one))


def test_a_tuple_as_one_label_and_new_tuples():
    labels = paired(WEEKS)
    assert predicted(groups(zip(SHOPS, WEEKS), ("b", 2)), fit(labels)).tolist() == [20]
    old, new = predicted(groups([("c", 3.0), ("c", 1.0)]), fit(labels))
    assert old == 30 and abs(new) < 6


def test_a_tuple_that_repeats_in_another_type():
    with pytest.raises(ValueError, match="at row 1 of dimension 'group' repeats"):
        groups([("a", 1), ("a", np.int64(1))])


def test_text_is_never_run():
    labels = ["(print('a'), 1)", "(np.load('a'), 1)", "(0, 1]", "(a, b)", "b'", "2020-13-45"]
    assert len(set(canonical_labels(labels))) == len(labels)


@pytest.mark.parametrize(
    "column", [["a", np.nan], ["a", None], [1, np.nan], pd.array([1, None]), pd.to_datetime(["2020", None])]
)
def test_a_missing_label(column):
    for arguments in ([column], [["a", "nan", "None"], column]):
        with pytest.raises(ValueError, match=r"at row 1 of dimension 'group' is missing.*fillna"):
            groups(*arguments)

"""Tables as users hold them give the clean answer, or an error that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import sokolstat as ss
from tests.simulate import regular

pytestmark = pytest.mark.xdist_group("ou.fit")
VALUES = regular(0, 3, 300, 0.5)[1]
FRAME = pd.DataFrame(VALUES, columns=list("abc"))
DAYS = pd.date_range("2020-01-01", periods=301)
TICKS = np.arange(301)


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


def dated(frequency, **options):
    return FRAME.set_index(pd.date_range("1980-01-01", periods=301, freq=frequency, **options))


ONE_UNIT_APART = {
    "times": (FRAME, {"times": TICKS}),
    "list of times": (FRAME, {"times": TICKS.tolist()}),
    "unix nanoseconds": (FRAME, {"times": 1_700_000_000 * 10**9 + TICKS}),
    "shuffled rows": (shuffled(FRAME.assign(t=TICKS)), {"times": "t"}),
    "newest first": (FRAME.set_index(DAYS)[::-1], {}),
    "times from the frame": (FRAME.assign(t=TICKS), {"times": pd.Series(TICKS, name="t")}),
    "times from the index": (shuffled(FRAME.rename_axis("t")), {"times": "t"}),
    "datetime index": (FRAME.set_index(DAYS), {}),
    "datetime index and dt": (shuffled(FRAME.set_index(DAYS)), {"dt": 1}),
    "datetime column": (shuffled(FRAME.assign(when=DAYS)), {}),
    "python dates": (FRAME.assign(when=DAYS.date), {}),
    "polars dates": (pl.DataFrame({**FRAME.to_dict("list"), "when": list(DAYS.date)}), {}),
    "lazy polars": (pl.DataFrame(FRAME.to_dict("list")).lazy(), {"dt": 1}),
    "durations": (FRAME.set_index(DAYS - DAYS[0]), {}),
    "daylight saving": (dated("6h", tz="Europe/Copenhagen"), {"dt": 1}),
    "zoned hours": (dated("h", tz="America/New_York"), {"time_unit": "hour"}),
    "month starts": (dated("MS"), {"time_unit": "month"}),
    "month ends": (dated("ME"), {"time_unit": "month"}),
    "periods": (dated("QS").to_period("Q"), {"time_unit": "quarter"}),
    "nullable": (FRAME.astype("Float64"), {"dt": 1}),
    "objects": (FRAME.astype(object), {"dt": 1}),
    "records": (FRAME.to_records(index=False), {"dt": 1}),
    "masked": (np.ma.masked_invalid(np.vstack([VALUES, np.full(3, np.inf)])), {"dt": 1}),
    "repeated index": (FRAME.set_index(TICKS // 2), {"dt": 1}),
    "empty last row": (FRAME.reindex(range(302)), {"dt": 1}),
    "a duration as dt": (FRAME, {"dt": pd.Timedelta("1h"), "time_unit": "hour"}),
    "labels upset by sorting": (FRAME.set_index(shuffled(FRAME).index), {"dt": 1}),
    "labels reversed with the rows": (FRAME.set_index(TICKS[::-1]), {"dt": 1}),
    "one group": (FRAME.assign(g="only"), {"dt": 1, "groups": "g"}),
}


@pytest.mark.parametrize("case", ONE_UNIT_APART)
def test_the_clean_answer(case):
    series, options = ONE_UNIT_APART[case]
    assert_allclose(ss.ou.fit(series, **options).drift, ss.ou.fit(VALUES, 1).drift, rtol=1e-7)


def test_the_time_unit_is_stated():
    daily, weekly = (ss.ou.fit(FRAME.set_index(DAYS), time_unit=unit) for unit in (None, "week"))
    assert "per day" in daily.summary() and "per week" in weekly.summary()
    assert_allclose(weekly.drift, 7 * daily.drift)


@pytest.mark.slow
def test_an_empty_row_leaves_a_longer_step():
    holed = FRAME.copy()
    holed.iloc[10::10] = np.nan
    net = ss.ou.fit(holed, 1)
    assert_allclose(net.drift, ss.ou.fit(holed.dropna(), times="index").drift)
    assert "30 rows with every cell missing" in net.summary()


def test_several_columns_label_replicates_in_any_row_order():
    long = FRAME[:300].assign(lab=np.repeat(["x", "y"], 150), dish=TICKS[:300] // 30 % 5)
    long = long.assign(t=TICKS[:300] % 30).astype({"lab": "category"})
    expected = ss.ou.fit(VALUES[:300], 1, groups=TICKS[:300] // 30).drift
    for series, options in [
        (shuffled(long), {"groups": ["lab", "dish"], "times": "t"}),
        (long.set_index(["lab", "dish", "t"]), {"groups": ("lab", "dish"), "times": "t"}),
        (long.sort_values("t").drop(columns="t"), {"groups": ["lab", "dish"], "dt": 1}),
        (VALUES[:300], {"groups": [long.lab.to_numpy(), long.dish.to_numpy()], "dt": 1}),
        (long[list("abc")], {"groups": long[["lab", "dish"]], "dt": 1}),
    ]:
        assert_allclose(ss.ou.fit(series, **options).drift, expected, rtol=1e-7)


STEP = {"dt": 1}
REFUSED = {
    "constant": (FRAME.assign(c=2.5), STEP, "'c' is constant"),
    "all missing": (FRAME.assign(c=np.nan), STEP, "'c'"),
    "duplicate": (FRAME.assign(c=2 * FRAME.a + 1), STEP, "'c' duplicates 'a'"),
    "sum": (FRAME.assign(c=FRAME.a + FRAME.b), STEP, r"\['a', 'b', 'c'\] are linearly"),
    "repeated name": (FRAME.set_axis(list("aab"), axis=1), STEP, "'a'"),
    "row counter": (FRAME.assign(year=1700 + TICKS), STEP, "'year' has no noise"),
    "numbers as text": (FRAME.astype({"b": str}), STEP, "'b' holds text"),
    "stray text": (FRAME.astype(object).replace({VALUES[9, 1]: "n/a"}), STEP, "'n/a' in row 9"),
    "no step": (FRAME, {}, "dt"),
    "both": (FRAME, {"dt": 1, "times": TICKS}, "not both"),
    "negative step": (FRAME, {"dt": -1}, "dt must be positive"),
    "times as dt": (FRAME, {"dt": TICKS}, "times="),
    "repeated time": (FRAME, {"times": np.minimum(TICKS, 299)}, "Rows 299 and 300"),
    "missing time": (FRAME, {"times": np.where(TICKS == 4, np.nan, TICKS)}, "row 4"),
    "short times": (FRAME, {"times": TICKS[1:]}, "300 rows"),
    "text times": (FRAME.assign(t=DAYS.astype(str)), {"times": "t"}, "Parse dates"),
    "unknown column": (FRAME, {"times": "t"}, "'t' names no column"),
    "unknown labels": (FRAME, STEP | {"groups": ["a", "dish"]}, "'dish' names no column"),
    "unknown unit": (FRAME.set_index(DAYS), {"time_unit": "fortnight"}, "fortnight"),
    "two dates": (FRAME.assign(s=DAYS, t=DAYS.shift(1)), {}, "choose one"),
    "business days": (dated("B"), STEP, "uneven"),
    "dropped rows": (FRAME.drop(index=50), STEP, "index jumps"),
    "dropped replicate rows": (
        FRAME.assign(g=TICKS // 100).drop(index=50),
        STEP | {"groups": "g"},
        "index jumps",
    ),
    "shuffled with its index": (shuffled(FRAME), STEP, "backwards"),
    "years descending": (FRAME.set_index(2000 - TICKS), STEP, "backwards at row 1"),
    "text dates descending": (FRAME.set_index(DAYS.astype(str))[::-1], STEP, "backwards"),
    "panel without groups": (
        FRAME.set_index([TICKS // 100, TICKS % 100]),
        STEP,
        "groups=",
    ),
    "misspelt weights": (
        FRAME,
        STEP | {"penalty_weights": FRAME.corr().rename(columns={"c": "C"})},
        "lacks",
    ),
    "a seed as key": (FRAME, STEP | {"bootstrap": 10, "key": 0}, "jax.random.key"),
    "missing label": (FRAME.assign(g=[None] + ["x"] * 300), STEP | {"groups": "g"}, "row 0"),
    "misaligned": (FRAME, {"times": shuffled(pd.Series(TICKS))}, "another order"),
    "constant input": (FRAME, STEP | {"inputs": np.ones(301)}, "constant"),
    "missing input": (FRAME, STEP | {"inputs": np.where(TICKS == 3, np.nan, TICKS)}, "row 3"),
    "no rows": (FRAME[:0], STEP, "Too few rows"),
    "transposed": (np.zeros((5, 3000)), STEP, "transposed"),
    "negative weight": (FRAME, STEP | {"penalty_weights": -np.eye(3)}, r"weights\[0, 0\]"),
    "weights' shape": (FRAME, STEP | {"penalty_weights": np.ones(3)}, "shape"),
    "negative penalty": (FRAME, STEP | {"penalties": [1, -1]}, r"penalties\[1\]"),
    "unknown rule": (FRAME, STEP | {"select": "aic"}, "select"),
    "no key": (FRAME, STEP | {"bootstrap": 10}, "key"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_the_error_names_the_cause(case):
    series, options, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        ss.ou.fit(series, **options)

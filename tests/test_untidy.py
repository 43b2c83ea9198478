"""An untidy frame gives the clean answer, or an error that names the cause."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import sokolstat as ss
from sokolstat.core import frames
from tests.entries import entries, named, sample

DAY = datetime.date(2020, 1, 1)
NAMES = {
    "numbers": pd.Index([30, 10, 20]),
    "levels": pd.MultiIndex.from_tuples([("b", 1), ("a", 2), ("a", 1)]),
    "mixed": pd.Index([2.5, "two words", DAY]),
}


def disguises(frame):
    """The same table in other types and under other indices, with its names kept for the cache."""
    rows = len(frame)
    yield "nullable", frame.convert_dtypes()
    yield "object", frame.astype(object)
    yield "sparse", frame.apply(pd.arrays.SparseArray)
    yield "repeated index", frame.set_axis(np.zeros(rows, int))
    yield "text index", frame.set_axis([f"row {i}" for i in range(rows)])
    yield "missing index", frame.set_axis(pd.Index([None, *(f"r{i}" for i in range(1, rows))]))
    yield "zoned index", frame.set_axis(pd.date_range(DAY, periods=rows, tz="Europe/London"))
    yield "shuffled index", frame.set_axis(np.random.default_rng(0).permutation(rows))


def shuffled(data):
    return data.sample(frac=1, random_state=0)


def with_cell(frame, column, cell):
    frame = frame.astype({column: object})
    frame.loc[7, column] = cell
    return frame


def test_types_and_indices_change_nothing(estimator):
    frame = pd.DataFrame(estimator.data(0))
    expected = estimator.estimate(estimator(frame))
    for form, untidy in disguises(frame):
        assert_allclose(estimator.estimate(estimator(untidy)), expected, rtol=1e-9, err_msg=form)


@pytest.mark.parametrize("entry", entries())
def test_types_and_indices_change_nothing_elsewhere(entry):
    frame = entry.data()
    expected = entry.call(frame)
    for form, untidy in [*disguises(frame), ("polars", pl.DataFrame(frame.to_dict("list")))]:
        assert_allclose(entry.call(untidy), expected, rtol=1e-9, err_msg=form)


def test_pyarrow_columns_change_nothing(estimator):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame(estimator.data(0))
    found = estimator(frame.astype("float64[pyarrow]"))
    assert_allclose(estimator.estimate(found), estimator.estimate(estimator(frame)), rtol=1e-9)


def test_bad_cells_and_repeated_names_are_named(estimator):
    frame = pd.DataFrame(estimator.data(0), columns=list("abc"))
    gaps = [] if estimator.function in (ss.ou.fit, ss.ou.path) else [pd.NA]  # they fill gaps in
    for cell in ("n/a", DAY, 1j, [1, 2], *gaps):
        untidy = frame.astype(object)
        untidy.iat[7, 1] = cell
        with pytest.raises(ValueError, match=r"'b'.* row 7"):
            estimator(untidy)
    with pytest.raises(ValueError, match=r"repeat \['a'\]"):
        estimator(frame.set_axis(list("aac"), axis=1))


@pytest.mark.parametrize("entry", entries())
@pytest.mark.parametrize("cell", [pd.NA, "0.25"], ids=["missing", "text"])
def test_bad_cells_are_named_elsewhere(entry, cell):
    with pytest.raises(ValueError, match=r"row 7|\[7\]"):
        entry.call(with_cell(entry.data(), "t", cell))


@pytest.mark.parametrize(
    "estimator",
    named("ou.path", "nls", "ols", "lingam", "cox", "aalen", "sparse_covariance", slow=True),
)
def test_names_need_not_be_text(estimator):
    data = estimator.data(0)
    levels = pd.DataFrame(data, columns=NAMES["levels"])
    found = estimator(levels)
    assert_allclose(estimator.estimate(found), estimator.estimate(estimator(data)), rtol=1e-9)
    assert len(found.to_frame()) == len(found.to_frame("polars")) > 0
    pyplot.close(ss.plot(found))


@pytest.mark.parametrize(
    "column",
    [
        [1, pd.NA, 0],
        np.array([1, pd.NA, 0], object),
        np.ma.array([1, 5, 0], mask=[0, 1, 0]),
        pd.array([True, None, False]),
        pd.Categorical([1, None, 0]),
        pd.Index([1, None, 0], dtype="Int8"),
        pd.Series([Decimal(1), pd.NaT, False]),
        pd.DataFrame({"categories": [1, None, 0]}),
        pl.Series([True, None, False]),
        pl.Series([1, None, 0], dtype=pl.Int128),
        pl.LazyFrame({"a": [1, None, 0]}),
    ],
)
def test_every_spelling_of_a_missing_number(column):
    assert_array_equal(frames.numbers(frames.vector(column, "y"), "y"), [1, np.nan, 0])


@pytest.mark.parametrize(
    "labels",
    [
        ["a", np.nan, "b"],
        [DAY, np.nan, DAY],
        [pd.Timestamp(DAY, tz="Asia/Tokyo"), pd.NaT, pd.Timestamp(DAY, tz="UTC")],
        np.ma.array(["a", "a", "b"], mask=[0, 1, 0]),
        pd.array(["a", None, "b"]),
        pd.cut([1, np.nan, 2], 2),
        pl.Series(["a", None, "b"], dtype=pl.Categorical),
    ],
)
def test_a_missing_label_is_not_a_label(labels):
    with pytest.raises(ValueError, match="marks is missing or infinite in row 1"):
        ss.counting.Events([1.0, 2.0, 3.0], labels, end=4.0)


def test_labels_of_mixed_types_are_refused():
    with pytest.raises(ValueError, match=r"marks mixes .*'int', 'str'"):
        ss.counting.Events([1.0, 2.0], pd.Series([1, "1"]), end=4.0)


def test_an_empty_frame_shows_no_types_of_event():
    frame = sample()[:0]
    with pytest.raises(ValueError, match="There are no events"):
        ss.counting.Events(frame.t, frame.kind, end=4.0)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_frame_is_not_one_column(library):
    data = sample()
    with pytest.raises(ValueError, match=r"y must be one column, got the columns \['u', 'x'\]"):
        ss.ols(data.t, library.DataFrame(data[["u", "x"]].to_dict("list")))


@pytest.mark.xdist_group("kaplan_meier")
def test_columns_that_are_not_read_may_hold_anything():
    frame = sample()
    junk = {"seen": [DAY, "never"] * 20, "tags": [[1], [2, 3]] * 20}
    expected = ss.counting.kaplan_meier(frame, stop="t", event="event").estimate
    wide = pl.DataFrame(frame.to_dict("list")).with_columns(
        pair=pl.struct("t", "u"), id=pl.col("kind").cast(pl.Int128)
    )
    for untidy in (frame.assign(**junk), wide):
        found = ss.counting.kaplan_meier(untidy, stop="t", event="event")
        assert_array_equal(found.estimate, expected)


def line(slope, x):
    return slope * x


PAIRED = {
    "ols": lambda a, b: ss.ols(a, b),
    "weights": lambda a, b: ss.ols(a.to_numpy(), a, weights=b),
    "dictionary": lambda a, b: ss.ols({"a": a, "b": b}, a.to_numpy()),
    "dictionary and y": lambda a, b: ss.ols({"a": a}, b),
    "folds": lambda a, b: ss.ridge(a, a, select="cv", folds=b > 1),
    "nls": lambda a, b: ss.nls(line, a, b, 1.0),
    "groups": lambda a, b: ss.ou.fit(a, 1.0, groups=b > 1),
    "cox": lambda a, b: ss.counting.cox(a, stop=b, event=np.ones(len(a))),
    "marks": lambda a, b: ss.counting.Events(a, b > 1, end=99.0),
    "matched_pairs": ss.nuisance.matched_pairs,
    "model_set": ss.nuisance.model_set,
    "sigma": lambda a, b: ss.sure(lambda y: y / 2, a, b, continuous=True),
    "jumps": lambda a, b: ss.counting.stochastic_exponential(a, jumps=b, continuous_variation=0),
}


@pytest.mark.parametrize("call", PAIRED.values(), ids=PAIRED)
def test_rows_that_their_indices_would_pair_otherwise_are_refused(call):
    frame = sample()
    levels = frame.set_index(["kind", frame.index])
    for data in (frame, levels):
        with pytest.raises(ValueError, match="in another order"):
            call(data.t, shuffled(data.u))
    with pytest.raises(ValueError, match="other rows had been dropped"):
        call(frame.t.drop(3), frame.u.drop(20))


def test_lags_and_reset_indices_pair_by_position():
    frame = sample()
    levels = frame.set_index(["kind", frame.index]).sort_index()
    for a, b in [
        (frame.t[:-1], frame.u[1:]),
        (levels.t[:-1], levels.u[1:]),
        (frame.t.drop(3), frame.u.drop(3).reset_index(drop=True)),
        (levels.t.rename_axis(["a", "b"]), levels.u.rename_axis(["a", "b"]).swaplevel()),
    ]:
        assert_array_equal(frames.matrix(frames.columns({"a": a, "b": b}, "X"), "X"), np.c_[a, b])


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_columns_are_matched_by_names_of_any_type(names):
    assert frames.positions(names[::-1], tuple(names[:2]), "X") == [2, 1]
    assert frames.positions(range(2), tuple(names[:2]), "X") == [0, 1]
    with pytest.raises(ValueError, match="X lacks"):
        frames.positions(names[1:], tuple(names[:2]), "X")


@pytest.mark.parametrize("estimator", named("ols", "lasso_path", "ica.fit"))
def test_new_rows_are_read_by_name(estimator):
    frame = pd.DataFrame(estimator.data(0))
    fit = estimator(frame)
    apply = fit.transform if estimator.function is ss.ica.fit else fit.predict
    expected = apply(frame)
    for form, untidy in disguises(frame[[2, 1, 0]]):
        assert_allclose(apply(untidy), expected, rtol=1e-12, err_msg=form)
    with pytest.raises(ValueError, match=r"lacks \[0\]"):
        apply(frame.rename(columns={0: 5}).iloc[:, : len(fit.names)])
    with pytest.raises(ValueError, match="row 7"):
        apply(with_cell(frame, 1, pd.NA))


@pytest.fixture(scope="module")
def curve():
    frame = sample()
    return ss.nls(lambda slope, rows: slope * rows["t"], frame[["t", "kind"]], frame.x, 1.0)


def test_a_curve_predicts_from_untidy_rows(curve):
    frame = sample()
    for form, untidy in disguises(frame):
        assert_allclose(curve.predict(untidy), curve.params * frame.t.to_numpy(), err_msg=form)


def test_clusters_may_be_labels_of_any_type(curve):
    ids = pd.Series(np.arange(40) % 8)
    expected, text = curve.robust(cluster=ids.to_numpy()).se, ids.astype(str)
    dates = pd.to_datetime(ids, unit="D").dt.tz_localize("Asia/Tokyo")
    for labels in (ids.astype("Int8"), text.astype("category"), dates, pl.Series(text.to_list())):
        assert_allclose(curve.robust(cluster=labels).se, expected)
    with pytest.raises(ValueError, match="missing or infinite in row 7"):
        curve.robust(cluster=text.mask(ids.index == 7).to_list())


def test_clusters_in_another_order_are_refused(curve):
    with pytest.raises(ValueError, match="in another order"):
        curve.robust(cluster=shuffled(pd.Series(np.arange(40) % 8)))


def test_two_ways_of_clustering_may_share_a_name(curve):
    ids = pd.Series(np.arange(40), name="id")
    ways = [ids % 8, ids // 5]
    assert_allclose(curve.robust(cluster=ways).se, curve.robust(cluster=np.column_stack(ways)).se)


@pytest.mark.parametrize("dtype", ["Float64", "category", object])
def test_a_model_reads_pandas_arrays(dtype):
    frame = sample()
    with pytest.raises(ValueError, match="row 7"):
        ss.nls(line, frame.t.mask(frame.index == 7).astype(dtype).array, frame.x, 1.0)


def test_a_frame_of_paths_has_its_times_down_the_rows():
    with pytest.raises(ValueError, match="last axis"):
        ss.counting.quadratic_variation(sample()[["t", "u"]])


def read_series(series, **roles):
    roles = {"times": None, "groups": None, "condition": None, "inputs": None} | roles
    dt = None if isinstance(series.index, pd.DatetimeIndex) else 1.0
    return ss.ou.series.read(series, dt, None, None, False, np.dtype(float), **roles)


@pytest.mark.parametrize("zone", ["Europe/London", "Europe/Berlin", "America/Los_Angeles"])
@pytest.mark.parametrize("frequency", ["MS", "ME", "QS"])
def test_months_are_equally_long_in_any_zone(zone, frequency):
    dates = pd.date_range(DAY, periods=40, freq=frequency, tz=zone)
    rows, _ = read_series(sample()[["t", "u"]].set_axis(dates))
    assert_array_equal(rows.steps, 1)


def test_inputs_may_share_a_name():
    frame = sample()
    rows, about = read_series(frame[["t", "u"]], inputs=[frame.x, frame.x**2])
    assert_array_equal(rows.inputs, np.c_[frame.x, frame.x**2])
    assert len(set(about.inputs)) == 2


@pytest.mark.parametrize("names", [NAMES["numbers"], NAMES["levels"]], ids=["numbers", "levels"])
def test_a_role_takes_a_name_of_any_type(names):
    frame = sample()[["t", "u", "x"]].set_axis(names, axis=1)
    for spec in (names[2], [names[2]]):
        rows, about = read_series(frame, inputs=spec)
        assert about.names == tuple(names[:2])
        assert_array_equal(rows.inputs[:, 0], frame.iloc[:, 2])


def test_a_row_of_the_data_sets_the_inputs():
    frame = sample().astype({"kind": "category"})
    _, about = read_series(frame[["t", "x", "kind"]], inputs=["x", "kind"])
    row = pd.Series({"kind": 1, "x": 0.5}, dtype=object)
    assert ss.ou.outlook.input_levels(about, row, ((),), float) == {"kind=1": 1, "x": 0.5}


MATRIX = np.array([[-2.0, 0.5, 0.0], [0.1, -1.0, 0.3], [0.0, 0.7, -3.0]])


@pytest.mark.parametrize("names", [*NAMES.values(), pd.RangeIndex(3)], ids=[*NAMES, "default"])
def test_a_process_reads_matrices_and_states_by_label(names):
    drift = pd.DataFrame(MATRIX, names, names)
    mean = pd.Series([1.0, 2.0, 3.0], names, dtype="Float64")
    model = ss.sde.OrnsteinUhlenbeck(drift[::-1], mean[::-1], sigma=drift[::-1].convert_dtypes())
    assert_array_equal(model.drift, MATRIX)
    assert_allclose(model.intercept, -MATRIX @ [1, 2, 3])
    assert_allclose(model.noise_cov, MATRIX @ MATRIX.T)
    assert_array_equal(model.do(mean[:0:-1]).levels, [0, 2, 3])
    with pytest.raises(ValueError, match="repeat"):
        model.do(mean.iloc[[0, 0]])


@pytest.mark.parametrize(("names", "labels"), [(list("abc"), list("abc")), (3, range(3))])
def test_a_constant_diffusion_is_read_by_label(names, labels):
    model = ss.sde.SDE(lambda x: -x, pd.DataFrame(MATRIX, labels)[::-1], names=names)
    assert_array_equal(model._dynamics().diffusion(np.zeros(3)), MATRIX)


def test_a_hawkes_process_reads_its_matrix_by_label():
    names = list("abc")
    branching = pd.DataFrame(np.abs(MATRIX) / 9, names, names)
    model = ss.counting.Hawkes(np.ones(3), branching[::-1], 1.0, names=names)
    assert_array_equal(model.branching, branching)


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_penalty_weights_of_a_network_are_read_by_label(names):
    weights = pd.DataFrame(np.abs(MATRIX), names, names)
    found = ss.ou.api._aligned(weights[::-1], ss.ou.series.About(tuple(names)))
    assert_array_equal(found, weights)


def test_repeated_labels_of_penalty_weights_are_refused():
    frame = sample()
    with pytest.raises(ValueError, match=r"repeat \['t'\]"):
        ss.lasso(frame[["t", "u"]], frame.x, penalty_weights=pd.Series([0, 1], ["t", "t"]))


@pytest.mark.xdist_group("model_set")
def test_a_mask_of_candidates_is_read_by_label():
    frame, mask = sample(), pd.Series({"u": True, "t": False})
    found = ss.nuisance.model_set(frame[["t", "u"]], frame.x, candidates=mask, size=1)
    assert found.term_names.tolist() == ["u"]


@pytest.mark.parametrize("names", [("self", "time"), (1, "1")])
def test_any_names_make_a_table(names):
    paths = ss.sde.Paths(np.arange(3.0), np.ones((3, 2)), np.zeros((), int), names)
    assert paths.to_frame().shape == paths.to_frame("polars").shape == (3, 3)


@pytest.mark.parametrize("estimator", named("cox"))
@pytest.mark.parametrize("rows", [[0], 0], ids=["frame", "series"])
def test_a_baseline_reads_numbered_columns_by_name(estimator, rows):
    frame = pd.DataFrame(estimator.data(0), columns=[2, 0, 1])
    fit = estimator(frame)
    found = fit.baseline(frame[[0, 1, 2]].iloc[rows])
    assert_allclose(found["hazard"], fit.baseline(frame.to_numpy()[0])["hazard"])


def test_the_columns_of_a_signal_s_companions_must_match():
    frame = sample()[["t", "u"]]
    with pytest.raises(ValueError, match=r"sigma .* another order"):
        ss.sure(lambda y: y / 2, frame, frame[["u", "t"]], continuous=True)
    with pytest.raises(ValueError, match=r"points .* another order"):
        ss.risk.project_finite(frame.iloc[0], frame[["u", "t"]])

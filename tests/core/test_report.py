import pickle

import numpy as np

import sokolstat as ss
from sokolstat.core.report import Table, labels


def test_a_table_gives_rows_columns_and_frames():
    table = Table(name=labels(["a", 7]), value=[1.5, 2.0])
    assert list(table) == [{"name": "a", "value": 1.5}, {"name": "7", "value": 2.0}]
    assert table["value"].tolist() == [1.5, 2.0]
    assert table.to_frame()["name"].tolist() == ["a", "7"]
    assert table[table["value"] > 5].to_frame("polars").shape == (0, 2)


def test_a_long_table_says_what_it_hides():
    assert "40 more rows" in repr(Table(value=np.arange(100)))


def test_html_is_escaped():
    markup = Table(name=labels(["<script>"]))._repr_html_()
    assert "&lt;script&gt;" in markup and "<script>" not in markup


def test_every_status_has_a_cause_and_its_error_pickles():
    for status in ss.Status:
        error = pickle.loads(pickle.dumps(ss.FitError(status, "partial")))
        assert (str(error), error.result) == (status.cause, "partial")


def test_a_narrow_interval_keeps_the_digits_that_tell_its_ends_apart():
    text = repr(Table(estimate=[29.00031], se=[0.0014], lower=[28.99757], upper=[29.00305]))
    assert text.split()[-4:] == ["29.0003", "0.0014", "28.9976", "29.0031"]

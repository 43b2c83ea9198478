"""Data frames, dictionaries and arrays, read as named NumPy columns."""

import datetime
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

Columns = dict[Hashable, np.ndarray]


def columns(data: Any, name: str) -> Columns | None:
    """The columns of a frame, of one of its series or of a dictionary; None for anything else."""
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {field: data[field] for field in data.dtype.names}
    if isinstance(data, Mapping):
        found = {key: vector(value, f"{name}[{key!r}]") for key, value in data.items()}
        if len({len(column) for column in found.values()}) > 1:
            lengths = {key: len(column) for key, column in found.items()}
            raise ValueError(f"The columns of {name} differ in length: {lengths}.")
        return found
    if isinstance(data, np.ndarray | Array | list | tuple):
        return None

    import narwhals as nw

    frame = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.Series):
        return {name if frame.name is None else frame.name: _from_series(frame)}
    if isinstance(frame, nw.DataFrame):
        return {key: _from_series(frame.get_column(key)) for key in frame.columns}
    return None


def index(data: Any) -> Columns:
    """The levels of a pandas index, by name; unnamed ones are "index", or "level_0" and on."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(data, pandas.DataFrame | pandas.Series):
        return {}
    levels = (data.index.get_level_values(i) for i in range(data.index.nlevels))
    default = "index" if data.index.nlevels == 1 else "level_{}"
    return {
        default.format(i) if x.name is None else x.name: vector(x, "The index")
        for i, x in enumerate(levels)
    }


def require_aligned(levels: Columns, owner: str, other: Any, name: str) -> None:
    """Refuse pandas data whose index is that of `owner` in another order."""
    for ours, theirs in zip(levels.values(), index(other).values(), strict=False):
        if not np.array_equal(ours, theirs) and set(ours.tolist()) == set(theirs.tolist()):
            raise ValueError(
                f"{name} has the index of {owner} in another order. Reindex it to match by "
                "label, or pass its values to match by position."
            )


def positions(labels: Iterable[Hashable], names: Sequence[Hashable], name: str) -> list[int]:
    """Where each of `names` stands among `labels`. Mere numbers keep their order."""
    labels = list(labels)
    if set(names) <= set(labels):
        return [labels.index(key) for key in names]
    if any(isinstance(key, str) for key in labels) and any(isinstance(key, str) for key in names):
        raise ValueError(f"{name} lacks {[key for key in names if key not in labels]}.")
    return list(range(len(labels)))


def vector(data: Any, name: str) -> np.ndarray:
    """One column. Missing numbers become NaN, and times with a zone are converted to UTC."""
    if hasattr(data, "to_series"):  # a pandas index
        data = data.to_series()
    elif hasattr(data, "categories"):
        data = sys.modules["pandas"].Series(data)
    found = columns(data, name)
    if found is not None and len(found) == 1:
        return next(iter(found.values()))
    array = np.ma.filled(data.astype(float), np.nan) if np.ma.isMA(data) else np.asarray(data)
    if array.ndim != 1:
        raise ValueError(f"{name} must be one column, got shape {array.shape}.")
    return _from_objects(array)


def _from_series(series: Any) -> np.ndarray:
    import narwhals as nw

    if series.dtype == nw.Datetime and series.dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    numeric = series.dtype.is_numeric() or series.dtype == nw.Boolean
    missing = series.is_null().to_numpy()
    if numeric and missing.any():
        values = np.full(len(missing), np.nan)
        values[~missing] = series.drop_nulls().to_numpy()
        return values
    values = series.to_numpy()
    if values.dtype == object:
        values = values.copy()
        values[missing] = None
    values = _from_objects(values)
    if series.dtype in (nw.Categorical, nw.Enum):
        return values.view(np.dtype(values.dtype, metadata={"categorical": True}))
    return values


def _from_objects(values: np.ndarray) -> np.ndarray:
    """Give Python's dates, durations and pandas' periods their NumPy types."""
    first = next((x for x in values if x is not None), None) if values.dtype == object else None
    if hasattr(first, "start_time"):
        return np.array([getattr(x, "start_time", None) for x in values], "datetime64[us]")
    if isinstance(first, datetime.date):
        return np.array([_naive(x) for x in values], "datetime64[us]")
    return values.astype("timedelta64[us]") if isinstance(first, datetime.timedelta) else values


def _naive(moment: Any) -> Any:
    zoned = getattr(moment, "tzinfo", None) is not None
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if zoned else moment


def is_temporal(column: np.ndarray) -> bool:
    return column.dtype.kind in "mM"


def is_text(column: np.ndarray) -> bool:
    kind = column.dtype.kind
    return kind in "UST" or (kind == "O" and any(isinstance(x, str | bytes) for x in column))


def is_categorical(column: np.ndarray) -> bool:
    """Whether the column is text, or its frame declared it categorical."""
    return "categorical" in (column.dtype.metadata or {}) or is_text(column)


def numbers(column: np.ndarray, name: str, hint: str = "") -> np.ndarray:
    """The column as float64. Text is refused, even where it spells a number."""
    if is_text(column):
        texts = [(row, x) for row, x in enumerate(column.tolist()) if isinstance(x, str | bytes)]
        row, text = next(((row, x) for row, x in texts if not _spells_number(x)), texts[0])
        raise ValueError(f"{name} holds text: {text!r} in row {row}. Convert it to numbers.{hint}")
    try:
        if column.dtype.kind in "biufO":
            return column.astype(np.float64, copy=False).view(np.float64)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must hold real numbers, got {column.dtype}.{hint}")


def matrix(table: Columns, name: str) -> np.ndarray:
    """The columns side by side, as float64."""
    if not table:
        raise ValueError(f"{name} has no columns.")
    return np.array([numbers(column, f"{name}[{key!r}]") for key, column in table.items()]).T


def _spells_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def require_complete(column: np.ndarray, name: str) -> None:
    """Raise at the first missing or infinite cell."""
    if column.dtype == object:
        absent = np.array([x is None or x != x for x in column], bool)
    else:
        absent = ~np.isfinite(column) if column.dtype.kind in "fmM" else np.zeros(0, bool)
    if absent.any():
        raise ValueError(f"{name} is missing or infinite in row {absent.argmax()}.")


def codes(label_columns: Columns, rows: int) -> np.ndarray:
    """One integer for each distinct combination of labels, in order of first appearance."""
    for key, column in label_columns.items():
        require_complete(column, f"The label {key!r}")
    combined = np.zeros(rows, int)
    for column in label_columns.values():
        combined = label_codes(combined * rows + label_codes(column).astype(int)).astype(int)
    return combined


def label_codes(column: np.ndarray) -> np.ndarray:
    """Whole numbers for the labels, in order of first appearance; NaN for a missing one."""
    if column.dtype == object:
        seen: dict[Any, int] = {}
        numbered = [
            np.nan if x is None or x != x else seen.setdefault(x, len(seen)) for x in column
        ]
        return np.array(numbered, float)
    _, first, inverse = np.unique(column, return_index=True, return_inverse=True)
    return np.where(column == column, np.argsort(np.argsort(first))[inverse], np.nan)

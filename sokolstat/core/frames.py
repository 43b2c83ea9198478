"""Data frames, dictionaries and arrays, read as named NumPy columns."""

import datetime
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from jax import Array
lazy import narwhals as nw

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
        levels = index(data)
        for key, value in data.items():
            require_aligned(levels, f"the other columns of {name}", value, f"{name}[{key!r}]")
        return found
    if isinstance(data, np.ndarray | Array | list | tuple):
        return None

    plain = {}
    if _is_pandas(data, "DataFrame"):
        require_distinct(data.columns.tolist(), f"The columns of {name}")
        plain = _plain_columns(data)
    frame = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.Series):
        unnamed = frame.name is None or (isinstance(frame.name, str) and not frame.name)
        return {name if unnamed else frame.name: _from_series(frame)}
    if isinstance(frame, nw.DataFrame):
        return {
            key: plain[j] if j in plain else _from_series(frame.get_column(key))
            for j, key in enumerate(frame.columns)
        }
    return None


def _plain_columns(frame: Any) -> dict[int, np.ndarray]:
    """A pandas frame's NumPy numbers by position, read a type at a time: it may have thousands."""
    places = defaultdict(list)
    for j, dtype in enumerate(frame.dtypes.tolist()):
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            places[dtype].append(j)
    blocks = ((group, frame.take(group, axis=1).to_numpy().T) for group in places.values())
    return {j: column for block in blocks for j, column in zip(*block, strict=True)}


def _is_pandas(data: Any, *kinds: str) -> bool:
    # By type, since a frame has an attribute for each of its columns.
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, tuple(getattr(pandas, kind) for kind in kinds))


def require_distinct(labels: Iterable[Hashable], name: str) -> None:
    if repeated := [key for key, count in Counter(labels).items() if count > 1]:
        raise ValueError(f"{name} repeat {repeated}. Give each a name of its own.")


def index(data: Any) -> Columns:
    """The levels of a pandas index, by name; unnamed ones are "index", or "level_0" and on.

    A dictionary has the index of its first series.
    """
    if isinstance(data, Mapping):
        data = next((x for x in data.values() if _is_pandas(x, "Series")), None)
    if not _is_pandas(data, "DataFrame", "Series"):
        return {}
    found: Columns = {}
    # Levels are picked by position, which is ambiguous while they are named by numbers.
    unnamed = data.index.set_names([None] * data.index.nlevels)
    for i, key in enumerate(data.index.names):
        if key is None or key in found:
            key = "index" if unnamed.nlevels == 1 else f"level_{i}"
        found[key] = vector(unnamed.get_level_values(i), "The index")
    return found


def row_labels(data: Any) -> list | None:
    """The labels of a pandas frame's or series' rows, as they would name columns."""
    return data.index.tolist() if _is_pandas(data, "DataFrame", "Series") else None


def require_same_columns(labels: Iterable[Hashable] | None, other: Any, name: str) -> None:
    theirs = list(columns(other, name) or ())
    if (ours := list(labels or ())) != theirs and set(ours) == set(theirs):
        raise ValueError(f"{name} has its columns in another order: {theirs}, not {ours}.")


def row_keys(*sources: Any) -> np.ndarray | None:
    """The first pandas index among these, as whole numbers that a result can hold."""
    for source in sources:
        for data in source.values() if isinstance(source, Mapping) else [source]:
            if _is_pandas(data, "DataFrame", "Series"):
                if data.index.dtype.kind in "iu":
                    return data.index.to_numpy(np.int64)
                return sys.modules["pandas"].util.hash_pandas_object(data.index).to_numpy(np.int64)
    return None


def require_keyed(keys: np.ndarray, other: Any, name: str) -> None:
    """`require_aligned` for the index that `row_keys` kept, and one column or a list of them."""
    for part in other if isinstance(other, list | tuple) and len(other) < 8 else [other]:
        theirs = row_keys(part)
        if theirs is not None and (fault := _misalignment([(keys, theirs)])):
            raise ValueError(
                f"{name} has the index of the data {fault}. Reindex it, or pass its values."
            )


def by_label(data: Any, name: str) -> Any:
    """A pandas series as a dictionary. Anything else is returned as it is."""
    if not _is_pandas(data, "Series"):
        return data
    require_distinct(data.index, f"The labels of {name}")
    return dict(zip(data.index, numbers(vector(data, name), name), strict=True))


def require_aligned(levels: Columns, owner: str, other: Any, name: str) -> None:
    """Refuse pandas data that its index and its order would pair with different rows of `owner`."""
    others = index(other) if levels else {}
    if len(levels) == len(others) > 0:
        keys = levels if levels.keys() == others.keys() else others
        pairings = [list(zip(levels.values(), (others[key] for key in keys), strict=True))]
    else:
        pairings = [[pair] for pair in itertools.product(levels.values(), others.values())]
    for pairs in pairings:
        if fault := _misalignment(pairs):
            raise ValueError(
                f"{name} has the index of {owner} {fault}. Reindex it to match by label, or pass "
                "its values to match by position."
            )


def _misalignment(pairs: list[tuple[np.ndarray, np.ndarray]]) -> str | None:
    """How two indices conflict, given the pairs of their levels."""
    rows = len(pairs[0][0])
    if any(len(b) != rows or is_temporal(a) != is_temporal(b) for a, b in pairs):
        return None
    if all(np.array_equal(a, b) for a, b in pairs):
        return None
    joined = (
        np.concatenate([a, b], dtype=None if a.dtype.kind == b.dtype.kind else object)
        for a, b in pairs
    )
    complete: Columns = {i: np.nan_to_num(label_codes(x), nan=-1) for i, x in enumerate(joined)}
    ours, theirs = codes(complete, 2 * rows).reshape(2, rows)
    if np.array_equal(ours, theirs):
        return None
    shared, here, there = np.intersect1d(ours, theirs, return_indices=True)
    distinct = len(np.unique(ours)), len(np.unique(theirs))
    if distinct == (len(shared), len(shared)):
        return "in another order"
    # An index that was reset says nothing, and one that is shifted throughout is a lag.
    reset = len(pairs) == 1 and any(np.array_equal(x, np.arange(rows)) for x in pairs[0])
    shifts = set((here - there).tolist())
    if not reset and distinct == (rows, rows) and (len(shifts) > 1 or shifts == {0}):
        return "only in part, as if other rows had been dropped"
    return None


def positions(labels: Iterable[Hashable], names: Sequence[Hashable], name: str) -> list[int]:
    """Where each of `names` stands among `labels`. Mere numbers keep their order."""
    labels = list(labels)
    require_distinct(labels, f"The labels of {name}")
    # Some results keep their names as text.
    places: dict = {str(key): j for j, key in enumerate(labels)}
    places |= {key: j for j, key in enumerate(labels)}
    if not (absent := [key for key in names if key not in places]):
        return [places[key] for key in names]
    numbered = [all(isinstance(key, int | np.integer) for key in x) for x in (labels, names)]
    default = any(list(x) == list(range(len(x))) for x in (labels, names))
    if len(absent) < len(names) or not (default or numbered[0] != numbered[1]):
        raise ValueError(f"{name} lacks {absent}.")
    return list(range(len(labels)))


def vector(data: Any, name: str) -> np.ndarray:
    """One column. Missing numbers become NaN, and times with a zone are converted to UTC."""
    pandas: Any = sys.modules.get("pandas")
    if _is_pandas(data, "Index"):
        data = data.to_series()
    elif pandas and isinstance(data, pandas.api.extensions.ExtensionArray):
        data = pandas.Series(data)
    if (found := columns(data, name)) is not None:
        if len(found) != 1:
            raise ValueError(f"{name} must be one column, got the columns {list(found)}.")
        return next(iter(found.values()))
    array = np.asarray(data)
    if np.ma.isMA(data):
        numeric = array.dtype.kind in "biuf"
        array = np.where(np.ma.getmaskarray(data), np.nan if numeric else None, array)  # pyright: ignore
    elif array.dtype.kind in "US" and isinstance(data, list | tuple):
        array = np.array(data, object)  # NumPy would spell a NaN among text as "nan"
    if array.ndim != 1:
        raise ValueError(f"{name} must be one column, got shape {array.shape}.")
    return _from_objects(array)


def _from_series(series: Any) -> np.ndarray:
    dtype = series.dtype
    if dtype.is_float():
        return series.to_numpy()
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if isinstance(dtype, nw.Int128 | nw.UInt128 | nw.Struct | nw.Array):  # no NumPy vector fits
        return np.fromiter(series.to_list(), object, len(series))
    numeric = dtype.is_numeric() or dtype.is_boolean()
    missing = series.is_null().to_numpy()
    if numeric and missing.any():
        values = np.full(len(missing), np.nan)
        values[~missing] = series.drop_nulls().to_numpy()
        return values
    values = _from_objects(series.to_numpy())
    if isinstance(dtype, nw.Categorical | nw.Enum):
        return values.view(np.dtype(values.dtype, metadata={"categorical": True}))
    return values


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, str | int | np.ndarray | Array):
        return False
    same = cell == cell  # pandas' NA answers with itself
    return cell is None or (not same if isinstance(same, bool | np.bool_) else same is cell)


def _from_objects(values: np.ndarray) -> np.ndarray:
    """Spell every missing cell as None, and give dates, durations and periods NumPy's types."""
    if values.dtype != object or set(map(type, values)) <= {str, int, bool}:
        return values
    values = values.copy()
    values[np.fromiter(map(_is_missing, values), bool, len(values))] = None
    if not (kinds := set(map(type, values)) - {type(None)}):
        return values
    if all(hasattr(kind, "start_time") for kind in kinds):
        return np.array([getattr(x, "start_time", None) for x in values], "datetime64[us]")
    if all(issubclass(kind, datetime.date | np.datetime64) for kind in kinds):
        return np.array([_naive(x) for x in values], "datetime64[us]")
    if all(issubclass(kind, datetime.timedelta | np.timedelta64) for kind in kinds):
        return values.astype("timedelta64[us]")
    return values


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


def require_uncoded(column: np.ndarray, name: str, hint: str = "") -> None:
    """Refuse categories that are labelled by numbers, which would be taken for a quantity."""
    if is_categorical(column) and not is_text(column):
        raise ValueError(
            f"{name} is categorical. Code it as dummies, or convert it to numbers.{hint}"
        )


def numbers(column: np.ndarray, name: str, hint: str = "") -> np.ndarray:
    """The column as float64. Text is refused, even where it spells a number."""
    if is_text(column) and len(column):
        texts = [(row, x) for row, x in enumerate(column.tolist()) if isinstance(x, str | bytes)]
        row, text = next(((row, x) for row, x in texts if not _spells_number(x)), texts[0])
        fix = "Convert it to numbers" + (
            "." if _spells_number(text) else ", with dummies for categories."
        )
        raise ValueError(f"{name} holds text: {text!r} in row {row}. {fix}{hint}")
    if column.dtype == object:
        column = np.where([_is_missing(x) for x in column], np.nan, column)
        if odd := {kind for kind in set(map(type, column)) if not _is_real(kind)}:
            row, cell = next((row, x) for row, x in enumerate(column) if type(x) in odd)
            raise ValueError(f"{name} must hold real numbers, got {cell!r} in row {row}.{hint}")
    elif column.dtype.kind not in "biuf" and len(column):
        raise ValueError(f"{name} must hold real numbers, got {column.dtype}.{hint}")
    return column.astype(np.float64, copy=False).view(np.float64)


def _is_real(kind: type) -> bool:
    # NumPy would turn these into floats without a word.
    lossy = np.datetime64 | np.timedelta64 | np.complexfloating
    return issubclass(kind, Real | Decimal | np.bool_) and not issubclass(kind, lossy)


def as_numbers(data: Any, name: str) -> Any:
    """A frame, a series or an array of objects as float64. Anything else is returned as it is."""
    if isinstance(data, np.ndarray) and data.dtype == object and not np.ma.isMA(data):
        if data.ndim == 2:
            return matrix(dict(enumerate(data.T)), name)
        return numbers(data.ravel(), name).reshape(data.shape)
    if isinstance(data, Mapping) or not hasattr(data, "__len__"):
        return data
    if (table := columns(data, name)) is None:
        return data
    if len(getattr(data, "shape", ())) == 1 and len(table) == 1:
        return numbers(next(iter(table.values())), name)
    return matrix(table, name)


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
        absent = np.fromiter(map(_is_missing, column), bool, len(column))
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
        cells = (x if isinstance(x, Hashable) else repr(x) for x in column)
        numbered = [np.nan if _is_missing(x) else seen.setdefault(x, len(seen)) for x in cells]
        return np.array(numbered, float)
    _, first, inverse = np.unique(column, return_index=True, return_inverse=True)
    return np.where(column == column, np.argsort(np.argsort(first))[inverse], np.nan)

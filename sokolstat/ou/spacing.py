"""Whether a pandas index contradicts the claim that rows are in order and `dt` apart."""

import numpy as np

from sokolstat.core import frames
from sokolstat.ou.roles import Source


def require_even_index(source: Source, replicate: np.ndarray) -> None:
    levels = {key: labels for key, labels in source.index.items() if key not in source.taken}
    if len(levels) > 1 and not replicate.any():
        raise ValueError(
            f"The index has the levels {list(levels)}. Name those that label series in groups=, "
            "or reset the index if the rows are one series."
        )
    if len(levels) != 1 or source.rows < 3:
        return
    [(key, labels)] = levels.items()
    order = np.argsort(replicate, kind="stable")
    later = np.flatnonzero(np.diff(replicate[order]) == 0) + 1
    numeric = labels.dtype.kind in "iuf"
    positions = labels.astype(float) if numeric else _dates(labels)
    if positions is None or not len(later):
        return
    steps = positions[order[later]] - positions[order[later - 1]]
    # Default labels record only where the rows once stood, which sorting by time also upsets.
    default = key == "index" and numeric and positions.min() <= 1
    if steps.min() < 0 and (not default or _smoother_by(positions, source, replicate)):
        raise ValueError(
            f"The index runs backwards at row {order[later][steps.argmin()]}. Sort by it if it "
            "gives the order in time; if the rows are in order as they stand, reset the index."
        )
    interleaved = key == "index" and (np.diff(order) != 1).any()
    if numeric and not interleaved and 0 < 1.25 * steps.min() < steps.max():
        raise ValueError(
            f"dt says that the steps are equal, but the index jumps before row "
            f"{order[later][steps.argmax()]}. If rows were dropped, put them back empty or pass "
            f"times={key!r}; if the steps are equal, reset the index."
        )


def _dates(labels: np.ndarray) -> np.ndarray | None:
    """Text that spells ISO dates, as numbers."""
    try:
        return labels.astype("datetime64[s]").astype(float) if frames.is_text(labels) else None
    except ValueError:
        return None


def _smoother_by(positions: np.ndarray, source: Source, replicate: np.ndarray) -> bool:
    """Whether the rows follow each other more closely in the index's order than in their own."""
    values = source.variables()[0]
    if len(np.unique(positions)) < len(positions) or not np.isfinite(values).any(axis=0).all():
        return False
    orders = np.lexsort((positions, replicate)), np.argsort(replicate, kind="stable")
    indexed, given = (np.nansum(np.abs(np.diff(values[order], axis=0)), axis=0) for order in orders)
    return bool((indexed < 0.9 * given).mean() >= 0.5)

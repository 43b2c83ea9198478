"""Which steps of replicate series share a time course."""

from typing import Any

import numpy as np

from sokolstat.core import frames
from sokolstat.core.devices import is_remote
from sokolstat.core.frames import Columns
from sokolstat.core.loops import is_traced

# A label splits the course if some variable's mean square between its levels is this many times
# that within them. A needless split costs a little power; a missed one invents edges.
SPLIT_RATIO = 4
FEW = 4
JITTER = 0.1  # times this near, as a fraction of the shortest step, count as the same


def shared_course(
    values: Any, ticks: Any, counted: np.ndarray, conditions: Columns, groups: Columns, notes: list
) -> tuple[np.ndarray | None, np.ndarray]:
    """A label for each step that names its time course, and which steps share theirs."""
    if is_traced(ticks):
        raise ValueError("Replicates need concrete times, or shared_course=False.")
    if not counted.any():
        return None, counted
    cells, shared = _cells(conditions, ticks, counted)
    origin = ""
    if 2 * shared.sum() < counted.sum():
        starts = np.concatenate([[True], ~counted])
        ticks, origin = ticks - ticks[starts][np.cumsum(starts) - 1], " from their first rows"
        cells, shared = _cells(conditions, ticks, counted)
    if 2 * shared.sum() < counted.sum():
        notes.append(
            "The series share too few times to remove a common time course. If there is one it "
            "will show as edges: round the times to their schedule, or describe it in inputs=."
        )
        return None, counted

    within = ["condition"] if frames.codes(conditions, len(ticks)).any() else []
    for key in groups if len(groups) > 1 and not is_remote(values) else ():
        split = conditions | {key: groups[key]}
        finer, kept = _cells(split, ticks, counted)
        affordable = kept.sum() >= 0.9 * shared.sum()
        if affordable and _differs(values[1:][kept], cells[kept], finer[kept]):
            conditions, cells, shared = split, finer, kept
            within.append(f"{key}, between which it differs")
    scope = f" within each {' and each '.join(within)}" if within else ""
    notes.append(f"Removed the time course that the replicates share{origin}{scope}.")
    notes.append("df and risk are of the deviations, and the model has the course's mean push.")
    if lost := counted.sum() - shared.sum():
        notes.append(f"Left out {lost} steps that no other replicate shares.")
    return cells, shared


def with_shared_gaps(values: Any, cells: np.ndarray, counted: np.ndarray, notes: list) -> Any:
    """Among few replicates, a cell that one lacks is left out of all.

    Missing cells are integrated out series by series. That is exact when they coincide, and
    otherwise needs a course that many replicates pin down.
    """
    if is_remote(values) or not (absent := np.isnan(values)).any():
        return values
    steps = np.flatnonzero(counted & (np.bincount(cells)[cells] <= FEW))
    lost = absent.copy()
    for rows in (steps, steps + 1):
        lacking = np.zeros((cells.max() + 1, values.shape[1]), bool)
        np.logical_or.at(lacking, cells[steps], absent[rows])
        lost[rows] |= lacking[cells[steps]]
    if extra := lost.sum() - absent.sum():
        notes.append(f"Treated {extra} cells as missing, because one of few replicates lacks them.")
    return np.where(lost, np.nan, values)


def _cells(labels: Columns, ticks: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, ...]:
    """Group the steps with equal labels between the same two times, and mark those not alone."""
    distinct, moment = np.unique(ticks, return_inverse=True)
    shortest = np.diff(ticks)[counted].min()
    apart = np.diff(distinct) > JITTER * shortest
    widths = distinct[np.append(apart, True)] - distinct[np.insert(apart, 0, True)]
    if widths.max() > 2 * JITTER * shortest:  # scattered times, not a schedule
        apart = np.diff(distinct) > 1e-6 * shortest
    moment = np.concatenate([[0], np.cumsum(apart)])[moment]
    own = np.where(counted, -1, np.arange(len(counted)))
    keys = np.stack([frames.codes(labels, len(ticks))[1:], moment[:-1], moment[1:], own], axis=1)
    _, cells, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    return cells, sizes[cells] > 1


def _differs(values: np.ndarray, coarse: np.ndarray, fine: np.ndarray) -> bool:
    """Whether the fine cells explain much more of some variable than the coarse ones do."""
    seen = ~np.isnan(values)
    values = np.where(seen, values, 0)

    def residuals(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes, sums = np.zeros((2, cells.max() + 1, values.shape[1]))
        np.add.at(sizes, cells, seen)
        np.add.at(sums, cells, values)
        means = sums / np.maximum(sizes, 1)
        return (seen * (values - means[cells]) ** 2).sum(axis=0), (sizes - (sizes > 0)).sum(axis=0)

    (total, total_df), (within, within_df) = residuals(coarse), residuals(fine)
    between, between_df = total - within, total_df - within_df
    large = between * within_df > SPLIT_RATIO * within * between_df
    return bool((large & (between_df > 0)).any())

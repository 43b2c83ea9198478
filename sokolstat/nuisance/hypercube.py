"""Cox and Battey's (2017) reduction of many columns to a few, and the search among those."""

import itertools
from typing import Any

import jax
import numpy as np

from sokolstat.nuisance.batches import p_values, standardised

SIDE = 15
LEVEL = np.log(0.01)


def _stage(
    x: np.ndarray, y: np.ndarray, pools: list, dimension: int, first: bool, logistic: bool
) -> list:
    """Arrange each pool of columns in a cube, regress on every line, and count each one's marks."""
    lines, longest = [], longest_line(len(y))
    for pool in pools:
        side = max(int(np.ceil(len(pool) ** (1 / dimension) - 1e-9)), 1)
        cube = np.append(pool, np.full(side**dimension - len(pool), -1)).reshape([side] * dimension)
        own = np.vstack(
            [np.moveaxis(cube, axis, -1).reshape(-1, side) for axis in range(dimension)]
        )
        lines.append(
            np.pad(own[(own >= 0).any(axis=1)], ((0, 0), (0, longest - side)), constant_values=-1)
        )
    sets = np.vstack(lines)
    logs = p_values(x, y, sets, logistic)
    marked = (logs.argsort(axis=1).argsort(axis=1) < 2) & (logs < 0) if first else logs < LEVEL
    marks = np.split(np.where(marked, sets, -1) + 1, np.cumsum(list(map(len, lines)))[:-1])
    return [np.bincount(own.ravel(), minlength=x.shape[1])[1:] for own in marks]


def longest_line(rows: int) -> int:
    return int(np.clip(rows // 3, 3, SIDE))


def survival(x: np.ndarray, y: np.ndarray, key: Any, repeats: int, logistic: bool) -> tuple:
    """For each column, the share of shuffled runs that it survives, and a score to rank them by."""
    size, side = x.shape[1] - 1, longest_line(len(y))
    shuffler = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))
    pools, scores = [shuffler.permutation(size) for _ in range(repeats)], np.zeros(size)
    top = max(int(np.ceil(np.log(size) / np.log(side) - 1e-9)), 2)
    for dimension in range(top, 1, -1):
        counts = _stage(x, y, pools, dimension, dimension == top, logistic)
        needed = (dimension + 1) // 2
        # Should too many survive for the next cube, those with the fewest marks go.
        room = side ** (dimension - 1) if dimension > 2 else size
        pools = [
            shuffler.permutation(
                pool[np.argsort(-own[pool], kind="stable")[: min((own >= needed).sum(), room)]]
            )
            for pool, own in zip(pools, counts, strict=True)
        ]
        scores = scores / 4 + np.mean(counts, axis=0) / dimension
        if not any(map(len, pools)):
            break
    return np.bincount(np.concatenate(pools), minlength=size) / repeats, scores


def products(
    x: np.ndarray, y: np.ndarray, kept: np.ndarray, most: int, logistic: bool
) -> list[tuple]:
    """The squares and products of the kept columns that matter beside their own main effects."""
    pairs = np.array(list(itertools.combinations_with_replacement(range(len(kept)), 2)))
    mains = x[:, kept]
    table = standardised(np.c_[mains, mains[:, pairs[:, 0]] * mains[:, pairs[:, 1]]])[0]
    logs = p_values(table, y, np.c_[pairs, len(kept) + np.arange(len(pairs))], logistic)[:, 2]
    return [tuple(kept[pairs[k]].tolist()) for k in np.argsort(logs)[:most] if logs[k] < LEVEL]

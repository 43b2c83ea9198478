"""The exact lasso path among a few columns of unit length, by Goodnight's sweep operator.

Between knots, everything is linear in the penalty. At a knot one column is swept in or out, which
changes the tableau by rank one. Those changes are kept as factors and never applied, since a knot
needs only one column of the result.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sokolstat.core.linalg import inverse_root

SMALL, BORDER = 448, 24


class Segments(NamedTuple):
    """At a penalty of t, `base - t * slope` holds the active coefficients and the others' pulls."""

    base: Array
    slope: Array
    signs: Array  # zero off the active set
    top: Array  # the penalty at which each segment starts; -1 past the last
    slot: Array  # the column that changed there


class _State(NamedTuple):
    """A knot costs little but the dispatch of its operations, so its numbers share few arrays."""

    turn: Array
    vectors: Array  # base, slope, signs and the tableau's diagonal
    history: Array  # of the first three
    factors: Array
    marks: Array  # each knot's level, slot and pivot, and the number of active columns after it
    slot: Array  # of the next knot
    level: Array


def _whitener(gram: Array, active: Array) -> Array:
    """The inverse of the Cholesky factor of the leading, active block; zero elsewhere."""
    size, width = len(gram), min(BORDER, len(gram))
    if size > SMALL:
        return _block_root(gram, active).T

    # Rows are added a few at a time, since LAPACK would take longer just to wake its threads.
    def border(turn: Array, root: Array) -> Array:
        new = turn * width + jnp.arange(width)
        rows = gram.at[new].get(mode="clip")
        whitened = rows @ root.T
        rest = rows.at[:, new].get(mode="clip") - whitened @ whitened.T
        edge = jax.nn.one_hot(new, size, dtype=gram.dtype) - whitened @ root
        return root.at[new].set(_block_root(rest, new < active.sum()).T @ edge, mode="drop")

    return lax.fori_loop(0, -(-active.sum() // width), border, jnp.zeros_like(gram))


def _block_root(matrix: Array, keep: Array) -> Array:
    block = keep[:, None] & keep
    return block * inverse_root(jnp.where(block, matrix, jnp.eye(len(keep), dtype=matrix.dtype)))


def tableau(
    gram: Array, cross: Array, target: Array, push: Array, active: Array
) -> tuple[Array, Array, Array]:
    """The swept Gram matrix, `base` and `slope`.

    `gram` covers the first columns, of which those marked are `active`. `cross` holds the inner
    products of the other columns with all, and `push` is the penalty's gradient at one.
    """
    k = len(gram)
    root, sides = _whitener(gram, active), jnp.stack([target, push])
    inside = sides[:, :k] @ root.T @ root
    inside += (sides[:, :k] - inside @ gram) @ root.T @ root
    # Through the root, errors grow with the condition number of the columns, not with its square.
    whitened, columns = cross[:, :k] @ root.T, lax.optimization_barrier(root.T)
    solved, slopes = columns @ columns.T, whitened @ root
    rest = cross[:, k:] - whitened @ whitened.T
    base, slope = jnp.hstack([inside, sides[:, k:] - inside @ cross[:, :k].T])
    return jnp.block([[-solved, slopes.T], [slopes, rest]]), base, slope


def follow(
    swept: tuple[Array, Array, Array],
    signs: Array,
    weights: Array,
    span: tuple[Array, Array],
    limits: tuple[Array, Array, Array],
    room: int,
    tolerance: Array,
) -> tuple[Segments, Array, Array]:
    """Walk down the `span` of penalties. Returns the segments, the last one's index, and its end.

    `limits` bound the knots (at most `room`), the active columns at which to stop, and those at
    which no more may enter. The walk also stops after a pivot that costs digits.
    """
    (matrix, base, slope), (start, floor), (budget, enough, most) = swept, span, limits
    eps, slots = float(jnp.finfo(base.dtype).eps), jnp.arange(len(base))

    def event(vectors: Array, level: Array, count: Array) -> tuple[Array, Array]:
        base, slope, signs, diagonal = vectors
        side = jnp.where(signs == 0, jnp.sign(base), -signs)
        rate = jnp.where(signs == 0, weights, 0) + side * slope
        # A column that depends on the active ones has no pull left at zero, and never enters.
        allowed = (diagonal > 400 * eps) & (weights < jnp.inf) & (count < most)
        moves = (side * base > tolerance) & jnp.where(signs == 0, allowed, weights > 0)
        at = side * base / rate
        # Ties go to the first column, so that only rounding can cause a cycle (Murty's rule).
        at = jnp.where((rate <= 0) | (at > level * (1 - 50 * eps)), level, at)
        at = jnp.where((signs == 0) & allowed & (weights == 0), level, jnp.where(moves, at, -1))
        return (j := jnp.argmax(at)), _item(at, j)

    def pivot(state: _State) -> _State:
        turn, (base, slope, signs, diagonal), j = state.turn + 1, state.vectors, state.slot
        here, (value, rate, old, size) = slots == j, _item(state.vectors, j, 1)
        new = jnp.where(old == 0, jnp.where(value < 0, -1, 1), 0).astype(base.dtype)
        way, weight = 2 * jnp.abs(new) - 1, _item(weights, j)
        column = _item(matrix, j) - (_item(state.factors, j, 1) / state.marks[:, 2]) @ state.factors
        column, rate, gain = jnp.where(here, size - way, column), rate + new * weight, 1 / size
        vectors = jnp.stack(
            [
                jnp.where(here, way * value * gain, base - column * value * gain),
                jnp.where(here, way * rate * gain - old * weight, slope - column * rate * gain),
                jnp.where(here, new, signs),
                jnp.where(here, -gain, diagonal - column**2 * gain),
            ]
        )
        count = _item(state.marks, state.turn)[3] + way
        rows = vectors[:3], column, jnp.stack([state.level, j.astype(base.dtype), size, count])
        buffers = (
            lax.dynamic_update_index_in_dim(buffer, row, turn, 0, allow_negative_indices=False)
            for buffer, row in zip(state[2:5], rows, strict=True)
        )
        return _State._make([turn, vectors, *buffers, *event(vectors, state.level, count)])

    def steady(state: _State) -> Array:
        size = _item(state.marks, state.turn)[2]  # positive as a column enters
        return (size > eps**0.35) | (size < 0) & (size > -(eps**-0.35))

    def more(state: _State) -> Array:
        open_ = (state.turn < budget) & (_item(state.marks, state.turn)[3] < enough)
        return steady(state) & open_ & (state.level > floor)

    vectors, count = jnp.stack([base, slope, signs, jnp.diag(matrix)]), jnp.abs(signs).sum()
    marks = jnp.tile(jnp.array([-1, 0, 1, count], base.dtype), (room + 1, 1)).at[0, 0].set(start)
    history = jnp.broadcast_to(vectors[:3], (room + 1, 3, len(base)))
    factors = jnp.zeros((room + 1, len(base)), base.dtype)
    state = _State(jnp.array(0), vectors, history, factors, marks, *event(vectors, start, count))
    state = lax.while_loop(more, pivot, state)
    base, slope, signs = state.history.swapaxes(0, 1)
    segments = Segments(base, slope, signs, state.marks[:, 0], state.marks[:, 1].astype(int))
    return segments, state.turn, jnp.where(steady(state), state.level, segments.top[state.turn])


def _item(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)

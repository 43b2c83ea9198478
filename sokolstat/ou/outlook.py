"""Forecasts from the end of a series, under given future inputs."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core import frames
from sokolstat.core.precision import as_float, require
from sokolstat.ou.series import About


class Ending(NamedTuple):
    """What a forecast needs beyond the fitted process, in the user's units."""

    covariance: Array  # of the missing cells in the last row
    inputs: Array  # in the last row
    step: Array
    level_effects: Array  # (p, inputs), with zero for a term that the others absorb
    change_effects: Array

    def forcing(self, levels: list, t: Any) -> tuple[Array, Array]:
        """The times between which the inputs' push on the rates is constant, and that push.

        A schedule moves from each of the times `t` to the next, as between two rows of the data.
        Constant levels are reached one step after the last row.
        """
        if any(level.ndim for level in levels):
            require(t[1:] - t[:-1], "For a schedule, diff(t)", lambda d: d > 0, "positive")
            path = jnp.stack([jnp.broadcast_to(level, t.shape) for level in levels], axis=1)
            return jnp.asarray(t), self._push(jnp.vstack([self.inputs, path[:-1]]), path)
        knots, held = jnp.sort(jnp.append(t, self.step)), jnp.array(levels, self.inputs.dtype)
        first = (knots <= self.step)[:, None]
        return knots, jnp.where(first, self._push(self.inputs, held), self._push(held, held))

    def _push(self, before: Array, after: Array) -> Array:
        return before @ self.level_effects.T + (after - before) @ self.change_effects.T


def _is_row(about: About, given: Any) -> bool:
    """Whether `given` is a series labelled by inputs, as a row of the data is."""
    labels, known = frames.row_labels(given), {*about.inputs, *dict(about.categories)}
    if not labels or given.ndim != 1 or given.name in known or not known >= set(labels):
        return False
    frames.require_distinct(labels, "The labels of inputs")
    return True


def input_levels(about: About, given: Any, shapes: tuple, dtype: Any) -> dict[Hashable, Any]:
    """The numeric level of each input that `given` sets, with categories as indicators."""
    if _is_row(about, given):
        given = dict(zip(given.index, given, strict=True))
    given = given if isinstance(given, Mapping) else frames.columns(given, "inputs")
    if given is None:
        raise ValueError("inputs must be a dictionary or a frame, keyed by the inputs' names.")
    categories, levels = dict(about.categories), {}
    for key, value in given.items():
        if key in categories:
            text = np.asarray(value).astype(str)
            if unknown := set(text.ravel().tolist()) - set(categories[key]):
                raise ValueError(f"{key!r} has the levels {categories[key]}, but not {unknown}.")
            found = {f"{key}={level}": text == level for level in categories[key][1:]}
        elif key in about.inputs:
            found = {key: frames.as_numbers(value, f"The input {key!r}")}
        else:
            raise ValueError(f"{key!r} is not among the inputs {about.inputs}.")
        for name, level in found.items():
            levels[name] = level = as_float(level, f"The input {key!r}", dtype)
            require(level, f"The input {key!r}", np.isfinite, "finite")
            if level.shape not in shapes:
                raise ValueError(f"The input {key!r} has shape {level.shape}, not one of {shapes}.")
    return levels

"""Whether two SDEs have the same generator, and so the same effects of every intervention."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.devices import precise
from sokolstat.core.options import require_key
from sokolstat.core.report import Report, Summary, Table, labels
from sokolstat.sde.coefficients import Dynamics, as_matrix, columns_of
from sokolstat.sde.model import SDE
from sokolstat.sde.noise import DRAWS
from sokolstat.sde.results import Paths

STATES = 64
JOINT = 4  # directions that mix the variables, beside their own axes
FREQUENCIES = 0.25, 1.0, 4.0  # over a typical jump
SURE = 6.5  # standard errors: equal laws exceed it once in 10^10 comparisons


class GeneratorComparison(Report):
    """The entries of two generators that differ, each at the state where it differs most."""

    parts: np.ndarray
    variables: np.ndarray
    first: np.ndarray
    second: np.ndarray
    states: np.ndarray
    checked: int = eqx.field(static=True)
    names: tuple = eqx.field(static=True)

    @property
    def refuted(self) -> bool:
        """Whether the generators differ. False is no proof that they are equal."""
        return bool(len(self.parts))

    def __repr__(self) -> str:
        found = f"differ in {', '.join(dict.fromkeys(self.parts))}" * self.refuted
        return f"GeneratorComparison({found or f'not refuted at {self.checked} states'})"

    def summary(self) -> Summary:
        at = {f"at {name}": x for name, x in zip(labels(self.names), self.states.T, strict=True)}
        table = Table(
            part=self.parts, variables=self.variables, first=self.first, second=self.second, **at
        )
        verdict = (
            "The generators differ, so the models need not agree on the effects of interventions."
            if self.refuted
            else f"No difference was found at {self.checked} states."
        )
        notes = [
            "Sampling can only refute equality. Equal generators with bounded Lipschitz "
            "coefficients give equal laws after every intervention, from equal starts."
        ]
        if "jumps" in self.parts:
            notes.append("For jumps, the figures are a part of the characteristic exponent.")
        return Summary("Comparison of generators", [verdict], table, notes)


def compare_generators(
    first: Any, second: Any, states: Any = None, *, key: Array
) -> GeneratorComparison:
    """Compare the drifts, Gaussian covariances and laws of jumps of two models at some states.

    Equal stationary laws are not enough for equal effects, and nor are equal transitions over one
    time step. The comparison cannot be traced.

    Args:
        first: an `SDE` or an `OrnsteinUhlenbeck`.
        second: another, with the same names in any order.
        states: rows or `Paths` at which to compare. By default they are random, of sizes from 0.01
            to 1,000, and half of them positive. Those where a model is not finite are left out.
    """
    require_key(key, "Comparing generators")
    first, second = (x if isinstance(x, SDE) else x.as_sde() for x in (first, second))
    names, dtype = first.names, first.levels.dtype
    if set(names) != set(second.names):
        raise ValueError(f"The models' variables differ: {names} and {second.names}.")
    placing, probing = jax.random.split(key)
    if states is None:
        states = _scattered(placing, len(names), dtype)
    elif isinstance(states, Paths):
        rows = np.stack([np.ravel(states[name]) for name in names], axis=1)
        states = rows[np.linspace(0, len(rows) - 1, min(len(rows), 16 * STATES), dtype=int)]
    states = np.atleast_2d(first._state(states, "states", -1))
    models = [
        (x._dynamics(), x.held, x.levels, np.array([x.names.index(name) for name in names]))
        for x in (first, second)
    ]
    states, parts = jax.device_get(_compare(models, states, probing))
    values = [x.reshape(len(states), -1) for key in ("drift", "covariance") for x in parts[key][:2]]
    usable = np.isfinite(np.hstack(values)).all(axis=1)
    if not usable.any():
        raise ValueError("At no state are both models finite. Give states=.")
    rows = [row for part in parts for row in _gaps(part, parts[part], usable, labels(names))]
    columns = [np.array(x) for x in zip(*rows, strict=True)] or [np.zeros(0, int)] * 5
    part, variables, ours, theirs, where = columns
    found = labels(part), labels(variables), ours, theirs, states[where]
    return GeneratorComparison(*found, int(usable.sum()), names)


def _scattered(key: Array, p: int, dtype: Any) -> np.ndarray:
    draws = np.array(jax.random.normal(key, (STATES, p), dtype))
    draws[::2] = np.abs(draws[::2])
    return draws * np.geomspace(0.01, 1000, STATES, dtype=dtype)[:, None]


def _gaps(part: str, values: tuple, usable: Any, names: Any) -> list[tuple]:
    """For each entry that differs: its variables, its two values and the state."""
    ours, theirs, slack = values
    with np.errstate(invalid="ignore", divide="ignore"):
        excess = np.nan_to_num(np.abs(ours - theirs) / slack, posinf=1e30)
    excess[~usable] = 0
    worst, rows = excess.argmax(axis=0), {}
    for index in map(tuple, np.argwhere(excess.max(axis=0) > 1)):
        if part == "jumps":
            title = names[index[0]] if index[0] < len(names) else "jointly"
        else:
            title = ", ".join(names[sorted(set(index))])
        rows.setdefault(
            title, (part, title, *(x[worst[index]][index] for x in (ours, theirs)), worst[index])
        )
    return [row for title, row in rows.items() if title != "jointly" or len(rows) == 1]


@jax.jit
@precise
def _compare(models: list, states: Array, key: Array) -> tuple[Array, dict]:
    """At each state and for each part, the two models' values and the gap that noise allows."""
    (_, held, levels, _), (_, also, others, order) = models
    states = jnp.where(held & also[order], levels, states)
    rounding = jnp.finfo(states.dtype).eps ** 0.5

    def at(item: tuple[Array, Array]) -> dict:
        drifts, covariances, jumps = zip(
            *(_local(item[0], *model) for model in models), strict=True
        )
        variance = jnp.diag(covariances[0] + covariances[1])
        spread = jnp.sqrt(jnp.outer(variance, variance))
        return {
            "covariance": (*covariances, rounding * spread),
            "drift": drifts,
            "jumps": _exponents(jumps, len(item[0]), item[1], rounding),
        }

    parts = lax.map(at, (states, jax.random.split(key, len(states))))
    # A value that cancels to nearly zero keeps the rounding error of its usual size.
    size = jnp.nan_to_num(jnp.abs(parts["drift"][0]), posinf=0)
    parts["drift"] += (rounding * (size + 1e-3 * jnp.median(size, axis=0)),)
    *covariances, slack = parts["covariance"]
    parts["covariance"] = (
        *covariances,
        slack + 1e-3 * jnp.median(jnp.nan_to_num(slack, posinf=0), axis=0),
    )
    pinned = [
        jnp.where(held & also[order], x, 0)[None] + 0 * states for x in (levels, others[order])
    ]
    return states, parts | {"level": (*pinned, rounding * jnp.abs(pinned[0]))}


def _local(x: Array, model: Dynamics, held: Array, _: Array, order: Array) -> tuple:
    """The drift, the covariance and the jumps' coefficients, in the first model's order."""
    x = jnp.zeros_like(x).at[order].set(x)

    def rows(matrix: Array) -> Array:
        return jnp.where(held[:, None], 0, matrix)[order]

    spread = rows(as_matrix(0 * x if model.diffusion is None else model.diffusion(x)))
    jumps = [(rows(as_matrix(a(x))), process, columns_of(a)) for a, process in model.jumps]
    return rows(model.drift(x)[:, None])[:, 0], spread @ spread.T, jumps


def _exponents(jumps: tuple, p: int, key: Array, rounding: Any) -> tuple[Array, Array, Array]:
    """The jumps' characteristic exponents, by direction, frequency and real or imaginary part."""
    terms = [term for model in jumps for term in model]
    if not terms:
        return (jnp.zeros((1, 1)),) * 3  # pyright: ignore[reportReturnType]
    sizing, turning, drawing = jax.random.split(key, 3)
    typical = sum(
        jnp.abs(a @ process.sizes(sizing, (d, 256)).astype(a.dtype)).mean(axis=1)
        for a, process, d in terms
    )
    directions = jnp.vstack([jnp.eye(p), jax.random.normal(turning, (JOINT, p)) / p**0.5])
    directions = directions.astype(terms[0][0].dtype) / jnp.where(typical > 0, typical, 1)

    def along(direction: Array) -> tuple[Array, Array, Array]:
        u = np.array(FREQUENCIES, direction.dtype)[:, None] * direction
        # Both models get the same keys, so that equal samplers leave no noise.
        ours, theirs = (
            sum(
                (
                    process.exponent(u @ a, jax.random.fold_in(drawing, k))
                    for k, (a, process, _) in enumerate(model)
                ),
                jnp.zeros_like(u[:, :1]),
            )
            for model in jumps
        )
        ours, theirs = (jnp.stack([x.real, x.imag], axis=1) for x in (ours, theirs))
        noise = SURE * (ours - theirs).std(axis=2) / DRAWS**0.5
        sampled = sum(process.intensity() * (direction @ a != 0).sum() for a, process, _ in terms)
        rare = 20 * sampled / DRAWS  # jumps too rare to have been drawn
        ours, theirs = ours.mean(axis=2), theirs.mean(axis=2)
        return ours, theirs, noise + rare + rounding * jnp.abs(ours).sum(axis=1, keepdims=True)

    return lax.map(along, directions)

"""LiNGAM: a linear acyclic model with non-Gaussian noise, and whether the data determine it."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from sokolstat.core.batching import run_keyed
from sokolstat.core.graphs import Graph
from sokolstat.core.options import count, require_choice, require_key
from sokolstat.core.precision import working_dtype
from sokolstat.core.report import Fit, Summary, Table, labels
from sokolstat.core.status import first_failure, settle
from sokolstat.core.table import Names, column_names
from sokolstat.ica import evidence, ordering, whitening
from sokolstat.ica.components import Unmix

MOST_COLUMNS = 300
LEVEL = 0.001  # of finding the noises of a true model dependent
CHANCE = 6.1  # the root information that a Gaussian noise reaches by chance in 2% of samples
ORIENTED = 1.0  # the log-likelihood, at least, by which an edge beats its reverse


class Candidate(NamedTuple):
    """The search's best model. It means nothing unless the fit is identified."""

    order: Int[Array, " p"]
    effects: Float[Array, "p p"]
    se: Float[Array, "p p"]


class CausalOrder(Fit):
    """`X = effects @ X + noise`, up to means. `effects[i, j] != 0` means that j drives i."""

    status: Array
    candidate: Candidate
    oriented: Bool[Array, "p p"]  # the candidate's edges whose direction the data determine
    dependent: Bool[Array, "p p"]  # pairs whose noises are not independent, against the model
    identified: Bool[Array, " p"]  # variables with all their edges oriented and no such partner
    frequencies: Float[Array, "p p"] | None
    columns: Names = eqx.field(static=True)
    method: str = eqx.field(static=True)

    @property
    def names(self) -> tuple:
        return column_names(self.columns, self.identified.shape[-1])

    @property
    def order(self) -> Array:
        """Column positions, causes first; all -1 unless every variable is identified."""
        return jnp.where(self.identified.all(axis=-1, keepdims=True), self.candidate.order, -1)

    @property
    def effects(self) -> Array:
        """The pruned effects; NaN both ways for an edge whose direction is not determined."""
        return jnp.where(self._open, jnp.nan, self.candidate.effects)

    @property
    def se(self) -> Array:
        """Their standard errors, which treat the order and the chosen edges as given."""
        return jnp.where(self._open, jnp.nan, self.candidate.se)

    @property
    def _open(self) -> Array:
        undirected = (jnp.abs(self.candidate.effects) > 0) & ~self.oriented
        return undirected | jnp.swapaxes(undirected, -1, -2)

    def __repr__(self) -> str:
        edges = f"{(self.candidate.effects != 0).sum()} edges" if not self._obstacle() else ""
        state = self._obstacle() or (edges if self.identified.all() else "not determined")
        return f"CausalOrder({self.identified.shape[-1]} variables; {state})"

    def edges(self) -> Table:
        """The candidate's edges. Where `oriented` is false, source and target may be swapped."""
        self._require_one()
        target, source = np.nonzero(np.asarray(self.candidate.effects))
        names, (_, effects, se) = labels(self.names), self.candidate
        columns = {"estimate": effects, "se": se, "oriented": self.oriented}
        columns |= {} if self.frequencies is None else {"frequency": self.frequencies}
        picked = {key: np.asarray(x)[target, source] for key, x in columns.items()}
        return Table(source=names[source], target=names[target], **picked)

    def graph(self) -> Graph:
        """The edges, with an arrow each way where the direction is not determined."""
        self._require_one()
        return Graph.of(self.effects != 0, self.names, "Causal graph")

    def summary(self) -> Summary:
        edges, names = self.edges(), labels(self.names)
        notes = ["Standard errors treat the order and the chosen edges as given."]
        if self.identified.all():
            verdict = f"Order, causes first: {', '.join(names[np.asarray(self.order)])}."
            notes.append("Between variables that no path joins, the order is a guess.")
        elif (dependent := np.asarray(self.dependent).any(axis=0)).any():
            verdict = (
                f"No order is found: the noises of {', '.join(names[dependent])} are dependent. "
                "There may be a hidden cause, a cycle or a nonlinear effect, or the search failed."
            )
        else:
            unsure = ", ".join(names[~np.asarray(self.identified)])
            verdict = (
                f"The order is not determined: the noises of {unsure} are too near Gaussian to "
                "tell cause from effect with these rows."
            )
        title = {"direct": "DirectLiNGAM", "ica": "ICA-LiNGAM"}[self.method]
        return Summary(title, [verdict], edges, notes)


def lingam(
    X: Any,
    *,
    method: str = "direct",
    bootstrap: int = 0,
    key: Array | None = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> CausalOrder:
    """Find the causal order of a linear acyclic model whose noises are independent, if any is sure.

    An edge is oriented when the noises at its ends are far enough from Gaussian for its size, and
    the order is reported only if all edges are and the noises pass a test of independence. The
    effects are differentiable in X, with the order and the edges held fixed.

    Args:
        X: a row for each independent observation. No common cause may be left out.
        method: "direct" for DirectLiNGAM, or "ica" for ICA-LiNGAM.
        bootstrap: how many resamples to repeat the search on, for `frequencies`.
        key: the random key that the bootstrap needs.

    >>> import numpy as np
    >>> cause, noise = np.random.default_rng(0).uniform(size=(2, 1000))
    >>> print(ss.ica.lingam(np.c_[cause + noise, cause]).order)
    [1 0]
    """
    require_choice(method, "method", ("direct", "ica"))
    if count(bootstrap, "bootstrap", 0):
        require_key(key, "The bootstrap")
    x, names = whitening.read(X, working_dtype(dtype), MOST_COLUMNS)
    whitening.require_rows(x, x.shape[1])
    plan, inputs = _Plan(method, bootstrap), (x, key if bootstrap else None)
    return settle(whitening.run(plan, inputs, names, reducible=False), throw=throw)


def _search(method: str, data: whitening.Moments) -> tuple[Array, Array]:
    """An order, and each variable's parents."""
    rows, matrix, n = lax.stop_gradient((data.centred / data.scale, data.correlation, data.rows))
    if method == "direct":
        order = ordering.direct(rows.T, n)
    else:
        unmixed = Unmix(len(matrix))((whitening.Sample(rows, n), None, 0.01 / n**0.5))
        order = ordering.by_ica(unmixed.unmixing)
    return order, ordering.pruned(matrix, order, n)


def _resample(method: str, sample: whitening.Sample, key: Array) -> Array:
    x, rows = sample
    drawn = jax.random.randint(key, (len(x),), 0, rows.astype(int))
    data = whitening.moments(whitening.Sample(x[drawn], rows))
    status = first_failure(data.status, whitening.whitener(data.correlation, x.shape[1])[1])
    return jnp.where(status == 0, _search(method, data)[1].astype(x.dtype), jnp.nan)


_RESAMPLE = {method: partial(_resample, method) for method in ("direct", "ica")}


@dataclass(frozen=True)
class _Plan:
    method: str
    bootstrap: int

    def __call__(self, inputs: tuple[whitening.Sample, Array | None]) -> CausalOrder:
        sample, key = inputs
        found = _fit(self.method, sample)
        if key is None:
            return found
        search = Partial(_RESAMPLE[self.method], lax.stop_gradient(sample))
        edges = run_keyed(search, key, self.bootstrap, label="bootstrap")
        return dataclasses.replace(found, frequencies=jnp.nanmean(edges, axis=0))


@partial(jax.jit, static_argnums=0)
def _fit(method: str, sample: whitening.Sample) -> CausalOrder:
    n, p, data = sample.rows, sample.values.shape[1], whitening.moments(sample)
    order, parents = _search(method, data)
    effects, se = ordering.regressions(data.correlation, parents, n)
    whitener, rank = whitening.whitener(data.correlation[order][:, order], p)
    places = jnp.argsort(order)
    noises = whitening.Blocks.of(data, whitener[places][:, places] / data.scale, np.float32)
    ratios = effects / jnp.where(parents, se, 1)
    oriented, dependent, gaussian = _verdict(*lax.stop_gradient((noises, ratios)), n)

    status = first_failure(data.status, rank)
    # Two Gaussian noises could hide a weak edge of either direction.
    open_ = (
        (parents & ~oriented) | dependent | (gaussian[:, None] & gaussian & ~np.eye(p, dtype=bool))
    )
    identified = ~(open_ | open_.T).any(axis=1) & (status == 0)
    units = data.scale[:, None] / data.scale
    candidate = Candidate(order, effects * units, se * units)
    return CausalOrder(status, candidate, oriented, dependent, identified, None, None, method)


def _verdict(noises: whitening.Blocks, ratios: Array, n: Array) -> tuple[Array, Array, Array]:
    """Which edges have a direction, from their t ratios; which noises are dependent or Gaussian."""
    noises = evidence.without_outliers(noises)
    survey = evidence.Survey.of(noises)
    dependent = evidence.dependent(noises, survey, LEVEL, linear=True)

    # Reversing an edge turns its two noises by an angle. A noise's score, as far as its features
    # show it, tells how far the data would turn them and how much information there is on that.
    slopes = survey.slope * survey.scale
    pull = noises.mean(lambda s, _: (slopes[..., None] * survey.features(s)).sum(axis=0) @ s.T)
    information = (slopes**2).sum(axis=0)
    turn = jnp.sign(ratios) * (pull.T - pull) / (information[:, None] + information)
    # Tails count unless they may come from a shared volatility, which many pairs can rule out.
    z, pairs = evidence.curvature(noises, survey), np.triu_indices(len(ratios), 1)
    pooled = z[pairs].sum() / max(len(pairs[0]), 1) ** 0.5
    tails = (z > jnp.where(pooled > 6, 1, 3)) * slopes[0] ** 2
    sure = jnp.maximum(jnp.sqrt(n * (tails + slopes[1] ** 2)) - CHANCE, 0) ** 2
    angle = jnp.arctan(jnp.abs(ratios) / n**0.5)
    clear = (sure + sure.T) * angle * (angle / 2 - turn) > ORIENTED
    refuted = dependent.any(axis=1)
    return clear & ~refuted[:, None] & ~refuted, dependent, n * information < (CHANCE + 1) ** 2

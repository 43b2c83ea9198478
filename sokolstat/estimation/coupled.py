"""A likelihood whose rows cannot be evaluated apart, such as those of one history of events."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from sokolstat.core.linalg import jacobian
from sokolstat.estimation.problem import Frame
from sokolstat.solvers.damped import Box, Limits, Minimum, Objective, minimise
from sokolstat.solvers.objectives import Losses


class Coupled(eqx.Module):
    """A `Problem`, given its negative log-likelihood as a function of the rows' weights."""

    weights: Array
    kind: ClassVar[str] = "mle"
    data: ClassVar[None] = None  # no columns for `cluster=` to name

    @abc.abstractmethod
    def losses(self, theta: Array, weights: Array) -> Array:
        """Terms that sum to the negative log-likelihood."""

    @abc.abstractmethod
    def valid(self) -> Array: ...

    @abc.abstractmethod
    def arrays(self) -> dict[Any, Any]: ...

    @property
    def rows(self) -> int:
        return self.weights.shape[-1]

    def observed(self) -> Array:
        return self.weights > 0

    def padded(self) -> Self:
        return self

    def repeated(self, counts: Array) -> Self:
        return eqx.tree_at(lambda problem: problem.weights, self, counts * self.weights)

    def settled(self, theta: Array) -> Self:
        return self

    def terms(self, theta: Array) -> Array:
        return self.losses(theta, self.weights)

    def value(self, theta: Array) -> Array:
        return self.terms(theta).sum()

    def gradient(self, theta: Array) -> Array:
        return jax.grad(self.value)(theta)

    def scores(self, theta: Array) -> Array:
        """What each row's weight adds to the gradient: for Cox's model, its score residual."""
        by_weight = jax.grad(lambda weights, theta: self.losses(theta, weights).sum())
        return jacobian(lambda theta: self.weights * by_weight(self.weights, theta), theta)[1].T

    def objective(self) -> Objective:
        return Losses(lambda theta, _: self.terms(theta), jnp.zeros(1), jnp.ones_like)

    def minimise(
        self, start: Array, box: Box | None, limits: Limits, *, careful: bool, record: int = 0
    ) -> Minimum:
        return minimise(self.objective(), start, box, limits, careful=careful, record=record)

    def frame(self, minimum: Minimum) -> Frame:
        return Frame(minimum.root, minimum.root)

    def leave_out(self, theta: Array, frame: Frame, scores: Array) -> tuple[Array, Array]:
        """Such rows have no leverage."""
        return scores, jnp.full_like(self.weights, jnp.nan)

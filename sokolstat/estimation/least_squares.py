"""A curve with its data, weights, loss and ridge term."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sokolstat.core.linalg import gram, jacobian, masked_inverse, root_of
from sokolstat.core.padding import extended, padded_rows
from sokolstat.core.staging import Staged
from sokolstat.core.status import Status, first_failure
from sokolstat.estimation import data
from sokolstat.estimation.losses import ROBUST, median_scale
from sokolstat.estimation.problem import Frame
from sokolstat.solvers.damped import Box, Limits, Minimum, clip, minimise
from sokolstat.solvers.objectives import Squares

MOST_RESCALINGS = 500


@jax.tree_util.register_static
@dataclass(frozen=True)
class Noise:
    loss: str
    known: bool  # the weights are inverse variances, not merely in proportion to them


class LeastSquares(NamedTuple):
    model: Staged
    x: Any
    y: Array  # (rows, ...)
    weights: Array | None  # broadcasts against y
    noise: Noise
    scale: Array | None = None  # of a robust loss
    ridge: Array | None = None
    counts: Array | None = None

    @property
    def kind(self) -> str:
        return "nls"

    @property
    def rows(self) -> int:
        return len(self.y)

    @property
    def is_plain(self) -> bool:
        return self.noise.loss == "squares" and self.ridge is None

    @property
    def blank(self) -> jax.ShapeDtypeStruct:
        """The shape of the parameters."""
        return jax.ShapeDtypeStruct((self.model.origin.adapter.layout.size,), self.y.dtype)

    def _rounding(self) -> Array:
        """That of a typical response. A geometric mean is hardly moved by an outlier."""
        sizes = jnp.abs(lax.stop_gradient(self._weighted(self.y)))
        counts = lax.stop_gradient(self.multiplicity()) * (sizes > 0)
        logs = counts * jnp.log(jnp.where(counts > 0, sizes, 1))
        return jnp.finfo(sizes.dtype).eps * jnp.exp(logs.sum() / jnp.maximum(counts.sum(), 1))

    def multiplicity(self) -> Array:
        """How often each entry of y counts."""
        present = jnp.ones_like(self.y) * (1 if self.weights is None else self.weights > 0)
        return present if self.counts is None else (present.T * self.counts).T

    def observed(self) -> Array:
        return self.multiplicity().reshape(self.rows, -1).sum(axis=1)

    def valid(self) -> Array:
        valid = jnp.isfinite(self.y).all()
        for leaf in data.named_leaves(self.x, self.model.used[1], "x").values():
            valid &= ~jnp.isnan(leaf).any()
        for amounts in (self.weights, self.ridge):
            valid &= amounts is None or (jnp.isfinite(amounts) & (amounts >= 0)).all()
        return valid & (self.scale is None or self.scale > 0)

    def arrays(self) -> dict[Any, Any]:
        weights = {} if self.weights is None else {"weights": self.weights}
        return {"y": self.y} | data.named_leaves(self.x, self.model.used[1], "x") | weights

    def take(self, index: Any) -> LeastSquares:
        x, y, weights, counts = data.take(
            (self.x, self.y, self.weights, self.counts), index, self.rows
        )
        return self.on(x, y)._replace(weights=weights, counts=counts)

    def on(self, x: Any, y: Any) -> LeastSquares:
        """The same model on other data."""
        return self._replace(model=self.model.restaged(self.blank, x), x=x, y=y)

    def padded(self) -> LeastSquares:
        rows, program = self.rows, self.model.origin.program
        size = padded_rows(self, rows, -(-program.cost // rows))
        if size is None:
            return self
        counts = np.ones(rows, self.y.dtype) if self.counts is None else self.counts
        x, y, weights = jax.tree.map(
            lambda leaf: extended(leaf, size) if data.has_rows(leaf, rows) else leaf,
            (self.x, self.y, self.weights),
        )
        model = self.model.padded(rows, size, self.blank, x)
        if model is None or model.result.shape not in (y.shape, ()):
            return self
        rest = self.noise, self.scale, self.ridge, extended(counts, size, 0)
        return LeastSquares(model, x, y, weights, *rest)  # pyright: ignore[reportArgumentType]

    def repeated(self, counts: Array) -> LeastSquares:
        return self._replace(counts=counts if self.counts is None else counts * self.counts)

    def _weighted(self, values: Array) -> Array:
        if self.weights is None:
            return values
        return jnp.where(self.weights > 0, root_of(self.weights) * values, 0)

    def mean(self, theta: Array) -> Array:
        return jnp.broadcast_to(self.model(theta, self.x).reshape(-1), (self.y.size,)).reshape(
            self.y.shape
        )

    def residuals(self, theta: Array) -> Array:
        """Weighted, but not yet robust."""
        return self._weighted(self.y - self.mean(theta))

    def _robust(self, residuals: Array) -> Array:
        if self.noise.loss == "squares":
            return residuals
        assert self.scale is not None
        root, width = ROBUST[self.noise.loss]
        return width * self.scale * root(residuals / (width * self.scale))

    def _counted(self, roots: Array) -> Array:
        if self.counts is None:
            return roots
        return jnp.where(self.counts > 0, roots.T * jnp.sqrt(self.counts), 0).T

    def influence_function(self, residuals: Array) -> tuple[Array, Array]:
        """The first and second derivatives of the loss at each residual."""
        slope = jax.grad(lambda r: (self._robust(r) ** 2).sum() / 2)
        return jax.jvp(slope, (residuals,), (jnp.ones_like(residuals),))

    def roots(self, theta: Array) -> Array:
        """The vector of which the value is half the sum of squares."""
        roots = self._counted(self._robust(self.residuals(theta))).ravel()
        return roots if self.ridge is None else jnp.append(roots, root_of(self.ridge) * theta)

    def settled(self, theta: Array) -> LeastSquares:
        if self.noise.loss == "squares" or self.scale is not None:
            return self
        # A fit that is exact for most rows would otherwise divide by zero.
        scale = median_scale(self.residuals(theta), self.multiplicity())
        return self._replace(scale=jnp.maximum(scale, 1e3 * self._rounding()))

    def terms(self, theta: Array) -> Array:
        return self._counted(self.residuals(theta))

    def value(self, theta: Array) -> Array:
        return (self.roots(theta) ** 2).sum() / 2

    def gradient(self, theta: Array) -> Array:
        roots, slopes = jacobian(self._replace(ridge=None).roots, theta)
        return slopes @ roots + (0 if self.ridge is None else self.ridge * theta)

    def scores(self, theta: Array) -> Array:
        roots, slopes = jacobian(self._replace(ridge=None).roots, theta)
        return (slopes * roots).reshape(len(theta), self.rows, -1).sum(axis=2).T

    def dormant(self, theta: Array) -> Array:
        """Zero, with the derivative of `gradient` in the weights that are zero."""
        if self.weights is None:
            return jnp.zeros_like(theta)
        # Near zero, every robust loss is the square.
        plain, theta = lax.stop_gradient((self._replace(weights=None), theta))
        residuals, slopes = jacobian(lambda x: plain.terms(x).ravel(), theta)
        weights, scores = jnp.broadcast_to(self.weights, self.y.shape).ravel(), slopes * residuals
        asleep = (weights == 0) & jnp.isfinite(scores).all(axis=0)
        return jnp.where(asleep, scores, 0) @ (weights - lax.stop_gradient(weights))

    def penalty(self, frame: Frame) -> Array | float:
        """The ridge term's curvature in the frame."""
        return 0.0 if self.ridge is None else frame.basis.T * self.ridge @ frame.basis

    def _design(self, theta: Array, frame: Frame) -> tuple[Array, Array]:
        """The derivatives of the residuals in the frame, and the loss's curvature at each."""
        residuals, slopes = jacobian(lambda x: self._counted(self.residuals(x)), theta, frame.basis)
        bends = self.influence_function(self.residuals(theta))[1]
        return slopes.reshape(len(theta), residuals.size), bends.ravel()

    def gram(self, theta: Array, frame: Frame) -> Array:
        return gram(self._design(theta, frame)[0])

    def gauss_newton(self, theta: Array, frame: Frame) -> Array:
        slopes, bends = self._design(theta, frame)
        return slopes * bends @ slopes.T + self.penalty(frame)

    def leave_out(self, theta: Array, frame: Frame, scores: Array) -> tuple[Array, Array]:
        slopes, bends = self._design(theta, frame)
        solved = masked_inverse(self.gauss_newton(theta, frame), frame.basis.any(axis=0)) @ slopes
        slopes, solved = (x.reshape(len(theta), self.rows, -1) for x in (slopes, solved))
        hats = bends.reshape(self.rows, -1, 1) * jnp.einsum("pia,pib->iab", slopes, solved)
        leverage, responses = jnp.trace(hats, axis1=1, axis2=2), hats.shape[1]
        if responses == 1:
            return scores / (1 - leverage[:, None]), leverage
        pulls = self._counted(self.influence_function(self.residuals(theta))[0])
        rest = jnp.eye(responses, dtype=hats.dtype) - hats
        pulls = jnp.linalg.solve(rest, pulls.reshape(self.rows, -1, 1))[..., 0]
        return jnp.einsum("pia,ia->ip", slopes, pulls), leverage

    def objective(self, parameters: int) -> Squares:
        spare = jnp.maximum(self.multiplicity().sum() - parameters, 1)
        magnitude = (self._counted(self._robust(self._weighted(self.y))) ** 2).sum()
        return Squares(self.roots, magnitude, lambda squares: squares / spare)

    def minimise(
        self, start: Array, box: Box | None, limits: Limits, *, careful: bool, record: int = 0
    ) -> Minimum:
        def solve(problem: LeastSquares, start: Array) -> Minimum:
            model: Any = partial(self.model, quick=not careful)
            objective = problem._replace(model=model).objective(len(start))
            return minimise(objective, start, box, limits, careful=careful, record=record)

        if self.noise.loss == "squares" or self.scale is not None:
            return solve(self, start)

        rounding = self._rounding()

        def rescale(state: tuple) -> tuple:
            last, scale, _, rounds = state
            found = solve(self._replace(scale=scale), last.x)
            following: Any = self.settled(found.x).scale
            moving = jnp.abs(following - scale) > 0.1 * limits.tolerance * scale + 100 * rounding
            return found._replace(steps=found.steps + last.steps), following, moving, rounds + 1

        def unfinished(state: tuple) -> Array:
            return state[2] & (state[0].status == 0) & (state[3] < MOST_RESCALINGS)

        first = self.settled(start := clip(box, start))
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, first, start))
        state = blank._replace(x=start), first.scale, jnp.array(True), 0
        found, _, moving, _ = lax.while_loop(unfinished, rescale, state)
        return found._replace(status=first_failure(found.status, (~moving, Status.NOT_CONVERGED)))

    def frame(self, minimum: Minimum) -> Frame:
        return Frame(minimum.root, minimum.root)

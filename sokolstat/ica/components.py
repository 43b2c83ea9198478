"""Independent component analysis, with standard errors and a verdict for each source."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from sokolstat.core.linalg import root_of
from sokolstat.core.loops import is_traced
from sokolstat.core.options import count, positive, require_key
from sokolstat.core.padding import trimmed
from sokolstat.core.precision import working_dtype
from sokolstat.core.report import Fit, Summary, Table, changed, labels
from sokolstat.core.status import Status, first_failure, settle
from sokolstat.core.table import Names, column_names, like_training
from sokolstat.ica import evidence, rotation, whitening

MOST_COLUMNS = 2000
SMALL = 20_000  # entries, up to which more digits cost next to nothing
ROUGH = 2.5e-5  # the finest tolerance within reach of single precision
CURVED = 4.0  # standard errors
WIDEST_ANGLE = 0.1  # the standard error, in radians, up to which a pair is told apart
GAUSSIAN_LEVEL, DEPENDENCE_LEVEL = 0.002, 0.01


class Components(Fit):
    """`sources = (X - mean) @ unmixing.T`, of unit variance, from the least Gaussian down."""

    unmixing: Float[Array, "k p"]
    mixing: Float[Array, "p k"]
    se: Float[Array, "k p"]  # of `unmixing`; NaN for a source that is not identified
    mixing_se: Float[Array, "p k"]
    mean: Float[Array, " p"]
    centred: Float[Array, "rows p"]
    identified: Bool[Array, " k"]
    leak_se: Float[Array, "k k"]  # of the share of source j in the estimate of source i
    contrast: Float[Array, " k"]  # a z statistic: negative for heavy tails, positive for light
    non_gaussian: Bool[Array, " k"]
    dependent: Bool[Array, "k k"]
    status: Array
    columns: Names = eqx.field(static=True)

    @property
    def names(self) -> tuple:
        return column_names(self.columns, self.mean.shape[-1])

    @property
    def sources(self) -> Array:
        ok = self.ok[..., None, None]
        centred, unmixing = (jnp.where(ok, x, 0) for x in (self.centred, self.unmixing))
        return jnp.where(ok, centred @ jnp.swapaxes(unmixing, -1, -2), jnp.nan)

    def transform(self, X: Any) -> Array:
        """The sources of new rows."""
        self._require_one(traced=True)
        x = like_training(X, self.columns, len(self.mean), self.mean.dtype)
        return (x - self.mean) @ self.unmixing.T

    def __repr__(self) -> str:
        size = self.identified.shape[-1]
        return f"Components({self._obstacle() or f'{self.identified.sum()} of {size} identified'})"

    def summary(self) -> Summary:
        self._require_one()
        identified, clear = np.asarray(self.identified), np.asarray(self.non_gaussian)
        k, z = len(identified), np.asarray(self.contrast)
        angle = np.where(np.eye(k), 0, np.maximum(self.leak_se, self.leak_se.T)).max(axis=1)
        reasons = {
            "yes": identified,
            "no: like other Gaussians": ~clear & ((~clear).sum() > 1),
            "no: dependent, or not separated": np.asarray(self.dependent).any(axis=1),
        }
        table = Table(
            source=np.arange(k),
            identified=np.select(list(reasons.values()), list(reasons), "no: too little evidence"),
            tails=np.where(clear, np.where(z < 0, "heavy", "light"), "Gaussian?"),
            z=z,
            angle_se=angle,
            **{f"in {name}": x for name, x in zip(labels(self.names), self.mixing, strict=True)},
        )
        facts = [f"{identified.sum()} of {k} sources are identified by {len(self.centred)} rows."]
        notes = [
            "angle_se is the largest error, in radians, of a source against another. The last "
            "columns are the mixing weights. Errors and tests take the rows as independent."
        ]
        if not identified.all():
            notes.append("A source that is not identified may be any mixture. Do not interpret it.")
        return Summary("Independent components", facts, table, notes)


def fit(
    X: Any,
    *,
    key: Array | None = None,
    components: int | None = None,
    tolerance: Any = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
) -> Components:
    """Unmix `X = mean + sources @ mixing.T` into independent sources, and say which are identified.

    The sources maximise the distance of `E log cosh` from its Gaussian value, on either side. One
    is identified if it is told apart from every other: one of the two is clearly not Gaussian, the
    angle between them has a standard error below 0.1, and they pass a test of independence. The
    estimates are differentiable in X, with the sources' order and signs held fixed.

    Args:
        X: a row for each independent observation.
        key: draws the start. Without one, the start is fixed.
        components: keep only this many principal components of the correlation matrix.
        tolerance: in radians. By default it is a twentieth of a standard error, or 1e-11 for small
            data.

    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> sources = np.c_[rng.laplace(size=5000), rng.normal(size=(5000, 2))]
    >>> print(ss.ica.fit(sources @ rng.normal(size=(3, 3))).identified)
    [ True False False]
    """
    x, names = whitening.read(X, dtype := working_dtype(dtype), MOST_COLUMNS)
    k = x.shape[1] if components is None else count(components, "components", 1)
    if k > x.shape[1]:
        raise ValueError(f"components={k} exceeds the {x.shape[1]} columns of X.")
    whitening.require_rows(x, k)
    if key is not None:
        require_key(key, "A random start")
    tolerance = default_tolerance(len(x), k) if tolerance is None else tolerance
    rough = len(x) * k > SMALL and not is_traced(tolerance) and bool(tolerance >= ROUGH)
    plan, inputs = Unmix(k, rough), (x, key, positive(tolerance, "tolerance", dtype))
    found = whitening.run(plan, inputs, names, reducible=True)
    if len(found.centred) > len(x):
        found = changed(found, centred=trimmed(found.centred, len(x)))
    return settle(found, throw=throw)


def default_tolerance(rows: int, k: int) -> float:
    return 1e-11 if rows * k <= SMALL else max(0.05 / rows**0.5, ROUGH)


@dataclass(frozen=True)
class Unmix:
    size: int
    rough: bool = True  # whether single precision reaches the tolerance

    @partial(jax.jit, static_argnums=0)
    def __call__(self, inputs: tuple[whitening.Sample, Array | None, Array]) -> Components:
        (sample, key, tolerance), k = inputs, self.size
        x, n = sample.values, lax.stop_gradient(sample.rows)
        data, dtype = whitening.moments(sample), np.float32 if self.rough else x.dtype
        whitener, rank = whitening.whitener(data.correlation, k)
        white = whitening.Blocks.of(data, whitener / data.scale, dtype)
        start = jax.random.normal(jax.random.key(0) if key is None else key, (k, k), np.float32)
        tolerance = jnp.maximum(tolerance, 200 * jnp.finfo(dtype).eps).astype(dtype)
        point = rotation.solve(*lax.stop_gradient((white, start.astype(dtype), tolerance)))
        turn = rotation.attach(data.centred, whitener / data.scale, point)

        sources = evidence.without_outliers(white.turned(turn))
        survey = evidence.Survey.of(sources)
        leak_se, contrast = (f(n).astype(x.dtype) for f in (survey.leak_se, survey.contrast))
        clear = evidence.non_gaussian(contrast, n, GAUSSIAN_LEVEL)
        dependent = evidence.dependent(*lax.stop_gradient((sources, survey)), DEPENDENCE_LEVEL)
        angle = jnp.maximum(leak_se, leak_se.T)
        resolved = (clear[:, None] | clear) & (angle < WIDEST_ANGLE) & ~dependent
        resolved &= evidence.curvature(sources, survey) > CURVED
        # A Gaussian source moves the others by less than their errors, and need not settle.
        settled = point.remaining <= jnp.maximum(2 * tolerance, 0.1 * angle)
        resolved &= settled | (clear[:, None] & clear)
        identified = (resolved | jnp.eye(k, dtype=bool)).all(axis=1) & (clear | (k > 1))
        status = first_failure(
            data.status, rank, (settled | ~(resolved & identified), Status.NOT_CONVERGED)
        )

        unmixing = turn @ whitener
        mixing, order = data.correlation @ unmixing.T, jnp.argsort(-jnp.abs(contrast))
        signs = jnp.sign(mixing[jnp.abs(mixing).argmax(axis=0), jnp.arange(k)])
        arrange = jnp.diag(signs)[order]
        unmixing, mixing = arrange @ unmixing / data.scale, data.scale[:, None] * mixing @ arrange.T
        identified, leak_se = identified[order] & (status == 0), leak_se[order][:, order]
        return Components(
            unmixing=unmixing,
            mixing=mixing,
            se=jnp.where(identified[:, None], root_of(leak_se**2 @ unmixing**2), jnp.nan),
            mixing_se=jnp.where(identified, root_of(mixing**2 @ leak_se**2), jnp.nan),
            mean=data.mean,
            centred=data.centred,
            identified=identified,
            leak_se=leak_se,
            contrast=contrast[order],
            non_gaussian=clear[order],
            dependent=dependent[order][:, order],
            status=status,
            columns=None,
        )

"""One curve for each group of rows, fitted in batches."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core import frames
from sokolstat.core.distributions import cutoff
from sokolstat.core.loops import is_traced
from sokolstat.core.options import probability
from sokolstat.core.parameters import Layout
from sokolstat.core.report import Report, Summary, Table, labels, listed
from sokolstat.core.status import Status, blank
from sokolstat.estimation import calling, data, diagnosis
from sokolstat.estimation.curve_fit import CurveFit
from sokolstat.estimation.fitting import Plan, Task
from sokolstat.estimation.recipes import label_columns

WASTE = 4  # a group is padded to at most this many times its rows, or to a few hundred


class Labels(NamedTuple):
    keys: tuple  # the names of the columns
    values: tuple[tuple, ...]  # for each group
    codes: np.ndarray


def read_labels(groups: Any, x: Any, rows: int, reader: data.Reader, kept: Any) -> Labels:
    if is_traced(groups):
        raise ValueError("groups cannot be traced: close over it as a NumPy array.")
    if reader.index is not None:
        frames.require_aligned(*reader.index, groups, "groups")
    columns = label_columns(
        groups, x if isinstance(x, dict) else frames.columns(x, "x"), "groups", rows
    )
    columns = {key: frames.vector(column, str(key)) for key, column in columns.items()}
    for key, column in columns.items():
        if len(column) != rows:
            raise ValueError(f"{key} has {len(column)} rows, but y has {rows}.")
    codes = frames.codes(columns, rows)
    first = np.unique(codes, return_index=True)[1]
    values = tuple(zip(*(column[first].tolist() for column in columns.values()), strict=True))
    return Labels(tuple(columns), values, codes if kept is None else codes[kept])


class _Each(NamedTuple):
    theta: Array
    se: Array
    cov: Array
    rss: Array
    df: Array
    status: Array


class GroupedFit(Report):
    """Curves on a leading axis of groups. `fits[label]` is one group's whole fit."""

    each: _Each
    task: Task
    codes: Array
    layout: Layout = eqx.field(static=True)
    keys: tuple = eqx.field(static=True)
    values: tuple = eqx.field(static=True)
    dropped: int = eqx.field(static=True)

    @property
    def labels(self) -> tuple:
        """The groups, in order of first appearance."""
        return tuple(value[0] if len(value) == 1 else value for value in self.values)

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names

    @property
    def params(self) -> Any:
        return self.layout.unflatten(self.each.theta)

    @property
    def se(self) -> Any:
        return self.layout.unflatten(self.each.se)

    @property
    def cov(self) -> Array:
        return self.each.cov

    @property
    def rss(self) -> Array:
        return self.each.rss

    @property
    def status(self) -> Array:
        return self.each.status

    @property
    def ok(self) -> Array:
        return self.each.status == 0

    def __repr__(self) -> str:
        return f"GroupedFit({len(self.values)} groups, {self.layout.size} parameters)"

    def _limits(self, level: Any) -> tuple[Array, Array]:
        theta, se = self.each[:2]
        half = cutoff(probability(level, theta.dtype), jnp.nan_to_num(self.each.df, nan=1))
        return theta - half[..., None] * se, theta + half[..., None] * se

    def confint(self, level: Any = 0.95) -> tuple[Any, Any]:
        """Wald limits. `fits[label].confint` has the other kinds."""
        lower, upper = self._limits(level)
        return self.layout.unflatten(lower), self.layout.unflatten(upper)

    def __getitem__(self, label: Any) -> CurveFit:
        """One group's fit. It raises the cause if that group failed."""
        if label not in self.labels:
            raise KeyError(f"{label!r} is not among the groups {listed(self.labels)}.")
        group = self.labels.index(label)
        task = self.task._replace(problem=self.task.problem.take(np.asarray(self.codes) == group))
        if self.ok[group]:
            task = task._replace(start=self.each.theta[group], starters=())
        return calling.run(CurveFit, task, self.layout, None, 0, True)

    def summary(self, level: float = 0.95) -> Summary:
        if is_traced(self) or self.status.ndim != 1:
            raise ValueError("This needs one finished fit, not a batch or a traced one.")
        each, p = jax.device_get(self.each), self.layout.size
        lower, upper = map(np.ravel, jax.device_get(self._limits(level)))
        columns = {
            "parameter": np.tile(labels(self.names), len(self.values)),
            "estimate": each.theta.ravel(),
            "se": each.se.ravel(),
            "lower": lower,
            "upper": upper,
            "rows": np.bincount(np.asarray(self.codes), minlength=len(self.values)).repeat(p),
            "status": labels(Status(code).name for code in each.status).repeat(p),
        }
        which = {
            f"{key} (group)" if key in columns else str(key): np.array(column).repeat(p)
            for key, column in zip(self.keys, zip(*self.values, strict=True), strict=True)
        }
        failed = [label for label, code in zip(self.labels, each.status, strict=True) if code]
        facts = [
            f"{len(self.values)} groups, each with its own noise. Wald limits at {100 * level:g}%."
        ]
        notes = [f"Dropped {self.dropped} rows with missing values."] if self.dropped else []
        if failed:
            notes.append(f"Failed: {listed(failed)}. Index the result to learn why.")
        return Summary("Nonlinear least squares by group", facts, Table(**which, **columns), notes)


@partial(jax.jit, static_argnums=0)
def _fit_batch(plan: Plan, template: Task, tables: tuple, index: Array, counts: Any) -> _Each:
    def one(index: Array, counts: Any) -> _Each:
        x, y, weights = data.take(tables, index, len(tables[1]))
        problem = template.problem._replace(x=x, y=y, weights=weights, counts=counts)
        found = blank(calling.planned(plan, template._replace(problem=problem)))
        se = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(found.se)])
        return _Each(
            found.theta, se, found.cov, found.totals.rss, found.covariance.df, found.status
        )

    return jax.vmap(one)(index, counts)


def _fit_padded(task: Task, plan: Plan, members: list[np.ndarray], lengths: np.ndarray) -> _Each:
    """Fit each group at the length given, repeating its last row at weight zero."""
    problem, parts = task.problem, []
    sizes = np.array([len(rows) for rows in members])
    flat, offsets = np.concatenate(members), np.cumsum(sizes) - sizes
    for length in np.unique(lengths):
        chosen, steps = lengths == length, np.arange(length)
        places = offsets[chosen, None] + np.minimum(steps, sizes[chosen, None] - 1)
        index, counts = flat[places.clip(0)], (steps < sizes[chosen, None]).astype(problem.y.dtype)
        template = task._replace(problem=problem.take(index[0]))
        tables = problem.x, problem.y, problem.weights
        parts.append(_fit_batch(plan, template, tables, index, None if counts.all() else counts))
    order = np.argsort(np.argsort(lengths, kind="stable"))
    return (
        parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: jnp.concatenate(x)[order], *parts)
    )


def _can_pad(problem: Any, rows: int, size: int) -> bool:
    """Whether the model provably ignores the repeated rows; one that uses `x.mean()` does not."""
    short, long = (problem.take(np.zeros(length, int)) for length in (rows, size))
    # Here the longer model keeps its own constants, so none may depend on the length.
    pairs = zip(short.model.constants, long.model.constants, strict=False)
    alike = all(a is b or (not is_traced(a, b) and np.array_equal(a, b)) for a, b in pairs)
    return alike and short.model.padded(rows, size, short.blank, long.x) is not None


def fit_groups(task: Task, layout: Layout, groups: Labels, kept: Any, record: int) -> GroupedFit:
    if record:
        raise ValueError("A history is kept only for a single fit, not with groups=.")
    if not is_traced(task):
        diagnosis.require_finite(task.problem)
    plan, sizes = Plan(layout, 0), np.bincount(groups.codes, minlength=len(groups.values))
    members = np.split(np.argsort(groups.codes, kind="stable"), np.cumsum(sizes)[:-1])
    exact = np.maximum(sizes, 1)
    tiers = np.floor(np.log(np.maximum(sizes.max(), 256) / np.maximum(sizes, 256)) / np.log(WASTE))
    lengths = np.zeros_like(exact)
    for tier in np.unique(tiers):
        lengths[tiers == tier] = exact[tiers == tier].max()

    pairs = {*zip(exact.tolist(), lengths.tolist(), strict=True)}
    safe = all(_can_pad(task.problem, rows, size) for rows, size in pairs if rows < size)
    each = _fit_padded(task, plan, members, lengths if safe else exact)
    dropped = 0 if kept is None else int((~kept).sum())
    return GroupedFit(each, task, groups.codes, layout, groups.keys, groups.values, dropped)  # pyright: ignore

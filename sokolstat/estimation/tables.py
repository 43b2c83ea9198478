"""What the methods of a fit return."""

from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from sokolstat.core.loops import is_traced
from sokolstat.core.parameters import flatten
from sokolstat.core.report import Report, Summary, Table, labels


def _require_one(scalar: Array) -> None:
    if np.ndim(scalar):
        raise ValueError("This needs one result, not a batch.")


class Interval(Report):
    """Estimates with standard errors and limits, each in the structure that was asked for."""

    estimate: Any
    se: Any
    lower: Any
    upper: Any
    level: Array
    title: str = eqx.field(static=True)

    def __repr__(self) -> str:
        shown = not is_traced(self) and not self.level.ndim
        return repr(self.summary()) if shown else f"Interval({self.title})"

    def summary(self) -> Summary:
        _require_one(self.level)
        fields = {key: getattr(self, key) for key in ("estimate", "se", "lower", "upper")}
        columns = {key: flatten(value, key, float)[0] for key, value in fields.items()}
        names = flatten(self.estimate, "estimate", float)[1].names
        table = Table(name=labels(name.removeprefix("params") for name in names), **columns)
        return Summary(f"{self.title}, at {100 * self.level:.4g}%", [], table)


class Test(Report):
    """A statistic on `df` constraints, and its p-value."""

    __test__ = False  # not one for pytest

    statistic: Array
    p_value: Array
    df: int = eqx.field(static=True)
    title: str = eqx.field(static=True)

    def __repr__(self) -> str:
        shown = not is_traced(self) and not self.statistic.ndim
        figures = (
            f"{self.statistic:.4g} on {self.df} df, p = {self.p_value:.3g}" if shown else "..."
        )
        return f"Test({self.title}: {figures})"

    def summary(self) -> Summary:
        _require_one(self.statistic)
        table = Table(statistic=[self.statistic], df=[self.df], p_value=[self.p_value])
        return Summary(self.title, [], table)


class Influence(Report):
    """What leaving out each row would do, to first order."""

    rows: Array  # positions in the data as given
    leverage: Array
    cooks: Array  # the squared change in standard errors, over the number of parameters
    change: Array  # (rows, parameters): the estimate less the estimate without the row
    names: tuple = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"Influence({self.rows.shape[-1]} rows)"

    def summary(self) -> Summary:
        _require_one(self.leverage[..., 0])
        changes = {
            f"change in {n}": x for n, x in zip(self.names, np.asarray(self.change).T, strict=True)
        }
        table = Table(row=self.rows, leverage=self.leverage, cooks=self.cooks, **changes)
        return Summary("Influence, largest first", [], table[np.argsort(-table["cooks"])])

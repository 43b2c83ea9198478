"""Tables and summaries, as text, as HTML and as data frames."""

import abc
import html
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array
lazy import narwhals as nw

from sokolstat.core.loops import is_traced
from sokolstat.core.status import Status, peek

SHOWN_ROWS = 60


def _cell(name: str, row: dict) -> str:
    """Four digits; or for an estimate and its limits, enough to show its standard error."""
    if not isinstance(value := row[name], float):
        return str(value)
    se, digits = row.get("se"), 4
    if (
        name in ("estimate", "lower", "upper")
        and isinstance(se, float)
        and 0 < se < abs(value) < np.inf
    ):
        digits = int(np.clip(np.log10(abs(value) / se) + 2, 4, 10))
    return f"{value:.{digits}g}"


class Table(Sequence):
    """Named columns. As a sequence, it holds one dictionary for each row."""

    def __init__(self, /, **columns: Any) -> None:
        self.columns = {name: np.asarray(column) for name, column in columns.items()}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, key: Any) -> Any:
        """A column by its name, a row by its position, or a table of the rows picked."""
        if isinstance(key, str):
            return self.columns[key]
        if isinstance(key, int | np.integer):
            return {name: column.item(key) for name, column in self.columns.items()}
        return Table(**{name: column[key] for name, column in self.columns.items()})

    def to_frame(self, backend: Any = "pandas") -> Any:
        """A data frame of the named library, such as "pandas" or "polars"."""
        text = {name: c.astype(str) for name, c in self.columns.items() if c.dtype == object}
        return nw.from_dict(self.columns | text, backend=backend).to_native()

    def _cells(self) -> Iterator[list[str]]:
        yield list(self.columns)
        for row in self[:SHOWN_ROWS]:
            yield [_cell(name, row) for name in row]

    def _rest(self) -> list[str]:
        hidden = len(self) - SHOWN_ROWS
        return [f"... and {hidden} more rows; to_frame() has them all."] if hidden > 0 else []

    def __repr__(self) -> str:
        padded = [
            [
                (c.rjust if column.dtype.kind in "fiu" else c.ljust)(max(map(len, cells)))
                for c in cells
            ]
            for column, cells in zip(
                self.columns.values(), zip(*self._cells(), strict=True), strict=True
            )
        ]
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        return "\n".join(lines + self._rest())

    def _repr_html_(self) -> str:
        header, *body = self._cells()
        rows = [_tags("th", header), *(_tags("td", row) for row in body)]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return _verbatim(f"<table>{table}</table>{_tags('p', self._rest())}")


def _tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def _verbatim(markup: str) -> str:
    """Keep a notebook from reading `$` as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


@dataclass(frozen=True, repr=False)
class Summary:
    """A title, facts, a table and notes. It prints as text, and as HTML in a notebook."""

    title: str
    facts: Sequence[str]
    table: Table
    notes: Sequence[str] = ()

    def __contains__(self, text: str) -> bool:
        return text in " ".join(str(self).split())

    def __repr__(self) -> str:
        def wrap(lines: Sequence[str]) -> list[str]:
            options = {"subsequent_indent": "  ", "break_on_hyphens": False}
            return [textwrap.fill(line, 100, **options) for line in lines]

        parts = [self.title, *wrap(self.facts), "", repr(self.table), "", *wrap(self.notes)]
        return "\n".join(parts).rstrip()

    def _repr_html_(self) -> str:
        head = _tags("h4", [self.title]) + _tags("div", self.facts)
        return _verbatim(head + self.table._repr_html_() + _tags("div", self.notes))


def assembled[Module: eqx.Module](kind: type[Module], fields: dict[str, Any]) -> Module:
    """A module from all its fields, without the checks that cost a tenth of a small fit."""
    module = object.__new__(kind)
    vars(module).update(fields)
    return module


def changed[Module: eqx.Module](module: Module, **fields: Any) -> Module:
    """`dataclasses.replace`, as quickly."""
    return assembled(type(module), vars(module) | fields)


class Report(eqx.Module):
    """A result that can be shown as a table."""

    @abc.abstractmethod
    def summary(self) -> Summary: ...

    def to_frame(self, backend: Any = "pandas") -> Any:
        """The summary's table as a data frame of the named library."""
        return self.summary().table.to_frame(backend)


class Fit(Report):
    """A result that may have failed."""

    status: eqx.AbstractVar[Array]

    @property
    def ok(self) -> Array:
        """False where the fit failed; `ss.Status(status).cause` says why."""
        return self.status == 0

    def _obstacle(self) -> str | None:
        """Why this is not one finished fit, if it is not."""
        if is_traced(self):
            return "traced"
        if self.status.ndim:
            return f"a batch of shape {self.status.shape}"
        return f"failed: {Status(int(self.status)).name}" if self.status else None

    def _require_one(self, *, traced: bool = False) -> None:
        """Refuse a batch, a failure that Python can see and, unless allowed, a traced fit."""
        if self.status.ndim:
            raise ValueError(
                f"This needs one fit, not a batch of shape {self.status.shape}. Call it under "
                "jax.vmap, or pick one with jax.tree.map(lambda x: x[i], result)."
            )
        if not traced and is_traced(self):
            raise ValueError("This cannot run under a JAX transformation.")
        if status := peek(self.status):
            raise ValueError(f"This needs a successful fit. {status.cause}")


def listed(items: Any, most: int = 8) -> str:
    items = list(items)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def counted(count: Any, noun: str) -> str:
    return f"{count} {noun}{'s' * bool(count != 1)}"


def labels(names: Iterable[Any]) -> np.ndarray:
    """Names as a column of text. If two would read alike, as 1 and "1" do, text is quoted."""
    names = list(names)
    texts = [str(name) for name in names]
    if len(set(texts)) < len(set(names)):
        texts = [repr(name) for name in names]
    return np.array(texts, dtype=object)

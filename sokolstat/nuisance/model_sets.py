"""Every small model that the data do not reject."""

import itertools
import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
lazy from scipy.special import ndtri

from sokolstat.core import frames
from sokolstat.core.loops import is_traced
from sokolstat.core.options import count, probability, require_choice, require_key
from sokolstat.core.precision import require, working_dtype
from sokolstat.core.report import Report, Summary, Table, labels
from sokolstat.core.table import Names, column_names, read_data, require_complete
from sokolstat.nuisance import batches, hypercube
from sokolstat.nuisance.wide import WideFit

MOST_MODELS = {"linear": 5_000_000, "logistic": 500_000}
KEEP, PRODUCTS = 20, 4


class ModelSet(Report):
    """Models as rows of positions in `terms`, padded with -1, the best fitting first."""

    models: np.ndarray
    p_values: np.ndarray  # of each against all the terms together
    coefs: np.ndarray  # in the data's units, laid out as `models`
    errors: np.ndarray
    survival: np.ndarray | None  # each column's share of the reductions that it survived
    terms: tuple[tuple[int, ...], ...] = eqx.field(static=True)  # the columns that each multiplies
    names: tuple = eqx.field(static=True)  # of the columns
    family: str = eqx.field(static=True)
    tried: int = eqx.field(static=True)
    level: float = eqx.field(static=True)
    notes: tuple[str, ...] = eqx.field(static=True)

    @property
    def term_names(self) -> np.ndarray:
        return labels(" * ".join(str(self.names[j]) for j in term) for term in self.terms)

    @property
    def included(self) -> np.ndarray:
        """A boolean for each model and term."""
        table = np.zeros((len(self), len(self.terms) + 1), bool)
        table[np.arange(len(self))[:, None], self.models] = True
        return table[:, :-1]

    @property
    def frequencies(self) -> np.ndarray:
        """The share of the models that hold each term."""
        return self.included.sum(axis=0) / max(len(self), 1)

    @property
    def substitution(self) -> np.ndarray:
        """Entry (a, b): how much more often b is in a model without a than in one with it."""
        held = self.included.astype(float)
        both, counts = held.T @ held, held.sum(axis=0)
        without = (counts - both) / np.maximum(len(self) - counts, 1)[:, None]
        gain = without - both / np.maximum(counts, 1)[:, None]
        return (
            gain * ((counts > 0) & (counts < len(self)))[:, None] * ~np.eye(len(counts), dtype=bool)
        )

    def __len__(self) -> int:
        return len(self.models)

    def __contains__(self, model: Any) -> bool:
        """Whether it holds the model of these columns, by name or position. A pair is a product."""
        terms = [
            tuple(sorted(_positions(x if type(x) is tuple else [x], self.names))) for x in model
        ]
        wanted = [term in terms for term in self.terms]
        return sum(wanted) == len(set(terms)) and bool((self.included == wanted).all(axis=1).any())

    def table(self) -> Table:
        """One row for each model."""
        names = self.term_names
        texts = labels(
            " + ".join(names[row[row >= 0]]) or "(intercept only)" for row in self.models
        )
        return Table(model=texts, size=(self.models >= 0).sum(axis=1), p=self.p_values)

    def refine(self, fit: WideFit) -> ModelSet:
        """Keep the models whose coefficients agree with a `wide_regression` of the same table.

        Each difference is measured against the sum of the two variances, and the level is shared
        among a model's terms. Up to `1 - level` more of the coverage may be lost.
        """
        if fit.names != self.names or self.family != "linear":
            raise ValueError(
                "refine needs a wide regression of the same columns, and a linear model."
            )
        columns = np.array([term[0] if len(term) == 1 else -1 for term in self.terms] + [-1])[
            self.models
        ]
        gaps = np.abs(self.coefs - np.asarray(fit.coef)[columns])
        z = ndtri(1 - (1 - self.level) / 2 / self.models.shape[1])
        kept = (
            (columns < 0) | (gaps <= z * np.hypot(self.errors, np.asarray(fit.se)[columns]))
        ).all(axis=1)
        rows = {
            name: getattr(self, name)[kept] for name in ("models", "p_values", "coefs", "errors")
        }
        return replace(
            self, **rows, notes=(*self.notes, f"Refinement removed {(~kept).sum()} models.")
        )

    def __repr__(self) -> str:
        return f"ModelSet({len(self)} of {self.tried} models, {len(self.terms)} terms)"

    def summary(self) -> Summary:
        """Each term's frequency, and the term that most often stands in for it."""
        names, gains = self.term_names, self.substitution
        best, gain = gains.argmax(axis=1), gains.max(axis=1)
        table = Table(
            term=names,
            frequency=self.frequencies,
            substitute=np.where(gain > 0.1, names[best], ""),
            gain=gain,
        )
        facts = [f"{len(self)} of {self.tried} models stand at the {1 - self.level:.3g} level."]
        if not len(self):
            facts.append("No model of this size stands, so a larger size= may be needed.")
        notes = [
            *self.notes,
            "A substitute's gain is how much more often it appears when the term is absent.",
        ]
        return Summary(
            "Confidence set of models",
            facts,
            table[np.argsort(-self.frequencies, kind="stable")],
            notes,
        )


def _positions(keys: Any, names: tuple) -> list[int]:
    if (rows := frames.row_labels(keys)) and keys.ndim == 1 and keys.dtype.kind == "b":
        keys = keys.iloc[frames.positions(rows, names, "The mask")]
    keys = (
        [keys]
        if isinstance(keys, str)
        else keys.tolist()
        if hasattr(keys, "tolist")
        else list(keys)
    )
    if len(keys) == len(names) and all(isinstance(key, bool | np.bool_) for key in keys):
        return np.flatnonzero(keys).tolist()
    by_name = all(key in names for key in keys)
    if not by_name and (
        unknown := [
            k
            for k in keys
            if type(k) is bool or not isinstance(k, int | np.integer) or not 0 <= k < len(names)
        ]
    ):
        raise ValueError(f"{unknown} are not columns of X.")
    return [names.index(key) if by_name else int(key) for key in keys]


def model_set(
    X: Any,
    y: Any,
    *,
    key: Any = None,
    family: str = "linear",
    size: int = 5,
    level: float = 0.99,
    candidates: Any = None,
    keep: int | None = None,
    products: bool | None = None,
    split: float = 0.6,
    repeats: int = 20,
) -> ModelSet:
    """The models of up to `size` terms that fit as well as all the plausible terms together.

    One part of the rows reduces the columns by regressions along the lines of a hypercube, and
    looks for squares and products (Cox and Battey, 2017). The other part tests every small model:
    by F, or by the score test if `family` is "logistic". A true model whose terms all survive is
    in the set with probability `level`. The search cannot be traced, and needs float64.

    Args:
        key: splits the rows, and shuffles the cube.
        candidates: the columns to test, by name, position or mask, instead of reducing them. They
            must not come from these rows. Unless `products=True`, no rows are set aside.
        keep: the columns that the reduction keeps: 20, or fewer if the rows are few.
        products: look for up to four squares and products of the centred columns.
        split: the share of the rows that chooses the terms. 0 uses all rows twice, which loses
            most of the coverage.
        repeats: of the reduction, each on a new shuffle.
    """
    require_choice(family, "family", MOST_MODELS)
    x, y, names = _read(X, y, logistic := family == "logistic")
    names, level = column_names(names, x.shape[1]), float(probability(level, float))
    if not 0 <= split < 1:
        raise ValueError(f"split must be at least 0 and below 1, got {split}.")
    kept = np.arange(len(names)) if candidates is None else np.unique(_positions(candidates, names))
    if not len(kept):
        raise ValueError("candidates must hold at least one column.")
    products = candidates is None if products is None else bool(products)
    testing_rows = len(y) - round(split * len(y))
    keep = int(np.clip(testing_rows // 3, 2, KEEP)) if keep is None else count(keep, "keep", 1)
    reducing = candidates is None and len(kept) > keep
    most = (keep if reducing else len(kept)) + PRODUCTS * products
    if (total := _number(most, size := count(size, "size", 1))) > MOST_MODELS[family]:
        raise ValueError(
            f"{most} terms make {total:,} models of up to {size}, and the limit is "
            f"{MOST_MODELS[family]:,}. Lower size= or keep=, or give fewer candidates."
        )

    choosing = testing = np.arange(len(y))
    notes, survival, terms = [f"The model is {family}."], None, []
    if reducing or products:
        require_key(key, "Unless given candidates=, model_set")
        splitting, shuffling = jax.random.split(key)
        if split:
            choosing, testing = _split(y, split, splitting, logistic)
        notes.append(
            f"{len(choosing)} rows chose the terms, and {len(testing)} others tested the models."
            if split
            else "The same rows chose the terms and tested the models, so the level does not hold."
        )
        first = batches.standardised(x[choosing])[0], y[choosing]
        if reducing:
            survival, scores = hypercube.survival(
                *first, shuffling, count(repeats, "repeats", 1), logistic
            )
            kept = np.sort(np.argsort(-scores, kind="stable")[:keep])
            notes.append("A model with a column that the reduction lost cannot be in the set.")
        terms = hypercube.products(*first, kept, PRODUCTS, logistic) if products else []
    terms = [(int(j),) for j in kept] + terms
    if len(testing) < len(terms) + 3:
        raise ValueError(
            f"{len(testing)} rows are too few to test {len(terms)} terms. Lower keep=."
        )

    centred = x[testing] - x.mean(axis=0)
    table, scales = batches.standardised(
        np.column_stack([centred[:, term].prod(axis=1) for term in terms])
    )
    sets = _subsets(len(terms), min(size, len(terms)))
    p_values, fits = batches.compare(table, y[testing], sets, logistic)
    order = np.argsort(-p_values, kind="stable")[: (p_values >= 1 - level).sum()]
    coefs, errors = (values[order] / scales[sets[order]] for values in fits[:2])
    return ModelSet(
        sets[order],
        p_values[order],
        coefs,
        errors,
        survival,
        tuple(terms),
        names,
        family,
        len(sets),
        level,
        tuple(notes),
    )


def _read(X: Any, y: Any, logistic: bool) -> tuple[np.ndarray, np.ndarray, Names]:
    if is_traced(X, y):
        raise ValueError("model_set returns a list of models, so it cannot be traced.")
    data, names = read_data(X, y, None, working_dtype(None))
    x, y = np.asarray(data.x), np.asarray(data.y)
    require_complete(x, names)
    frames.require_complete(y, "y")
    if logistic:
        require(y, "y", lambda y: (y == 0) | (y == 1), "0 or 1")
    if len(y) < 10 or not np.ptp(y):
        raise ValueError("model_set needs 10 or more rows, and a response that varies.")
    return x, y, names


def _split(y: np.ndarray, share: float, key: Any, by_class: bool) -> tuple[np.ndarray, np.ndarray]:
    order = np.asarray(jax.random.permutation(key, len(y)))
    order = order[np.argsort(y[order], kind="stable")] if by_class else order
    first = np.diff(np.round(share * np.arange(len(y) + 1))) > 0
    if not all(len(part) > 3 and np.ptp(y[part]) for part in (order[first], order[~first])):
        raise ValueError("The split leaves a part with too few rows, or in which y does not vary.")
    return order[first], order[~first]


def _number(terms: int, size: int) -> int:
    return sum(math.comb(terms, k) for k in range(min(size, terms) + 1))


def _subsets(terms: int, size: int) -> np.ndarray:
    padded = (
        subset + (-1,) * (size - k)
        for k in range(size + 1)
        for subset in itertools.combinations(range(terms), k)
    )
    return np.fromiter(itertools.chain.from_iterable(padded), np.int32).reshape(-1, size)

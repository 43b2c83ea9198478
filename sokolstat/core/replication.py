"""Simulations, bootstraps and batches of fits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.tree_util import Partial

from sokolstat.core import fingerprint, frames
from sokolstat.core.batching import key_at, run_all, run_traced
from sokolstat.core.loops import is_traced
from sokolstat.core.options import count, require_key, require_room
from sokolstat.core.parameters import path_name
from sokolstat.core.precision import as_float
from sokolstat.core.report import Report, Summary, Table, counted, labels
from sokolstat.core.staging import Staged, stage
from sokolstat.core.status import STATUS_TAG, Status, first_failure

_PROPERTIES = "params", "psi", "effects"
_ESTIMATES = (*_PROPERTIES, "coef", "coefs", "covariance", "drift", "drifts", "estimate", "p_value")
_ESTIMATES += "risk", "statistic", "unmixing", "values"
_ONCE = "It is compiled once for all of them, so draw with jax.random and not with NumPy."


def _is_result(node: Any) -> bool:
    return isinstance(node, Report)


def _estimates(result: Report) -> Any:
    names = [name for name in _ESTIMATES if name in vars(result) or name in _PROPERTIES]
    found = {name: x for name in names if (x := getattr(result, name, None)) is not None}
    if not found:
        raise ValueError(f"A table cannot show a {type(result).__name__}. Return its numbers.")
    return found.get("params", found)


class Replicates(Report):
    """What each run returned, on a leading axis, and the first failure among its fits."""

    values: Any
    status: Array

    @property
    def ok(self) -> Array:
        return self.status == 0

    def __len__(self) -> int:
        return self.status.shape[-1]

    def __getitem__(self, index: Any) -> Any:
        """What one run returned, or several."""
        return jax.tree.map(lambda x: x[index], self.values)

    def __repr__(self) -> str:
        failed = "" if is_traced(self) else f", {np.count_nonzero(self.status)} failed"
        return f"Replicates({len(self)} runs{failed})"

    def columns(self) -> dict[str, np.ndarray]:
        """Each number that a run returned. A result gives its main estimates."""
        if is_traced(self) or self.status.ndim != 1:
            raise ValueError("This needs finished runs, not a batch of them or traced ones.")
        tree = jax.tree.map(
            lambda x: _estimates(x) if _is_result(x) else x,
            self.values,
            is_leaf=_is_result,
        )
        return {
            path_name(path, "value") + (str(list(index)) if index else ""): np.asarray(x)[:, *index]
            for path, x in jax.tree.leaves_with_path(tree)
            for index in np.ndindex(x.shape[1:])
        }

    def to_frame(self, backend: Any = "pandas") -> Any:
        """A row for each run."""
        columns, names = self.columns(), labels(status.name for status in sorted(Status))
        key = "run status" if "status" in columns else "status"
        return Table(**columns, **{key: names[np.asarray(self.status)]}).to_frame(backend)

    def summary(self) -> Summary:
        columns, ok = self.columns(), np.asarray(self.ok)
        kept = np.array([x[ok] for x in columns.values()], float).reshape(len(columns), ok.sum())
        if ok.sum() < 2:
            kept = np.full((len(columns), 2), np.nan)
        limits = np.quantile(kept, [0.025, 0.975], axis=1, method="inverted_cdf")
        with np.errstate(invalid="ignore"):
            mean, spread = kept.mean(axis=1), kept.std(axis=1, ddof=1)
        table = Table(
            name=labels(columns),
            mean=mean,
            mean_se=spread / kept.shape[1] ** 0.5,
            sd=spread,
            **{"2.5%": limits[0], "97.5%": limits[1]},
        )
        failures = zip(*np.unique(np.asarray(self.status)[~ok], return_counts=True), strict=True)
        notes = [f"Left out {n} with {Status(k).name}. {Status(k).cause}" for k, n in failures]
        infinite = zip(columns, np.isinf(kept).sum(axis=1), strict=True)
        notes += [f"{name} is infinite in {counted(n, 'run')}." for name, n in infinite if n]
        return Summary("Replicates", [f"{ok.sum()} of {len(ok)} runs succeeded."], table, notes)


@dataclass(frozen=True)
class _Run:
    """Calls the function, and finds the status of every fit in it, returned or not."""

    differentiated = False

    def __call__(self, function: Callable, key: Array | None, item: tuple) -> Replicates:
        def run(*args: Any) -> Any:
            slim = jax.tree.map(_slim, function(*args), is_leaf=_is_result)
            return jax.tree.map(jnp.asarray, slim)

        index, *given = item
        args = given if key is None else [*given, key_at(key, index)]
        (program, shapes), tag = _traced(run, args), {"name": STATUS_TAG}
        _require_sound(program, keyed=not given)
        size = len(program.outvars)
        tagged = [
            x.outvars[0] for x in program.eqns if x.primitive.name == "name" and x.params == tag
        ]
        debug = program.debug_info._replace(result_paths=None)
        program = program.replace(outvars=[*program.outvars, *tagged], debug_info=debug)
        found = jaxpr_as_fun(program)(*jax.tree.leaves(args))
        values = jax.tree.structure(shapes).unflatten(found[:size])
        parts = jax.tree.leaves(values, _is_result)
        statuses = [*found[size:], *(x.status for x in parts if hasattr(x, "status"))]
        numbers = [(x == x, Status.NOT_FINITE) for x in parts if not _is_result(x)]
        return Replicates(values, first_failure(*map(jnp.max, statuses), *numbers))


def _traced(run: Callable, args: list) -> tuple[Jaxpr, Any]:
    """The program and its results' shapes. Numbers that differ in a second trace were drawn."""
    try:
        first, second = (
            jax.make_jaxpr(lambda *args: run(*args), return_shape=True)(*args) for _ in range(2)
        )
    except TypeError as error:
        if "Shapes must be" not in str(error):
            raise
        raise ValueError(
            "A size cannot vary between runs. Call replicate once for each."
        ) from error
    if fingerprint.of_numbers(first[0]) != fingerprint.of_numbers(second[0]):
        raise ValueError(f"The function draws numbers that all runs would share. {_ONCE}")
    return first


def _require_sound(program: Jaxpr, *, keyed: bool) -> None:
    types: Any = [x.aval for x in program.outvars]
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in types):
        raise ValueError("The function must return numbers. For a key, use jax.random.key_data.")
    if keyed and not any(x is program.invars[0] for step in program.eqns for x in step.invars):
        raise ValueError(f"The function ignores its key, so every run would be the same. {_ONCE}")


def _slim(node: Any) -> Any:
    return node.without_data() if hasattr(node, "without_data") else node


def _run(staged: Staged, key: Array | None, item: tuple) -> Replicates:
    return staged.verbatim(key, item)


def replicate(
    function: Callable, over: Any, *, key: Array | None = None, chunk: int | None = None
) -> Replicates:
    """Run a function many times: compiled once, in bounded memory, on all local devices.

    A run that fails does not stop the others. Its status is that of the first fit in it that
    failed, or else `NOT_FINITE` if it returns a NaN. The results depend on neither
    `chunk` nor the devices, beyond rounding. Fits that are returned lose their data.

    Args:
        function: takes one item, one key, or an item and a key. It returns any pytree.
        over: the number of runs, or a pytree of arrays with an item for each on the leading axis.
        key: run i gets `jax.random.fold_in(key, i)`.
        chunk: how many runs a device does side by side; by default as many as suit it.

    >>> import jax
    >>> def mean(key):
    ...     y = jax.random.normal(key, (25,))
    ...     return ss.mle(lambda mean, y: -((y - mean) ** 2) / 2, y, 0.0).params
    >>> runs = ss.replicate(mean, 2000, key=jax.random.key(0))
    >>> print(runs.ok.all(), f"{runs.values.std():.1f}")
    True 0.2
    """
    if key is not None or isinstance(over, int | np.integer):
        require_key(key, "A number of runs")
    items = _items(over)
    width = None if chunk is None else count(chunk, "chunk", 1)
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items)
    staged = None if is_traced(items, key) else stage(function, _Run(), key, one)
    if staged is None or is_traced(staged):
        # Derivatives may be taken, so no program of an earlier call can stand in.
        return run_traced(Partial(lambda item: _Run()(function, key, item)), items, width)
    size = len(items[0]) * sum(x.size for x in jax.tree.leaves(staged.result))
    require_room(size, "The results", "Return less from each run.")
    return run_all(Partial(_run, staged, key), items, label="runs", width=width)


def _spells_array(node: Any) -> bool:
    return isinstance(node, list) and all(np.isscalar(x) or _spells_array(x) for x in node)


def _array(node: Any) -> Any:
    """A frame becomes its columns, and a masked cell NaN."""
    if (table := frames.columns(node, "over")) is not None:
        return table if np.ndim(node) == 2 else next(iter(table.values()))
    if np.ma.isMA(node):
        return as_float(node, "over", float)
    return node if isinstance(node, Array) else np.asarray(node)


def _items(over: Any) -> tuple:
    """Each run's position, and its item if there is one."""
    if isinstance(over, int | np.integer):
        return (np.arange(count(over, "The number of runs", 1)),)
    if isinstance(over, list) and not _spells_array(over):
        raise ValueError(
            "over is a list of arrays or records. Stack them to have a run for each, or make them "
            "a tuple to give each run a row of each."
        )
    over = jax.tree.map(_array, over, is_leaf=_spells_array)
    arrays = jax.tree.leaves(over)
    if any(isinstance(x, np.ndarray) and x.dtype.kind not in "biufc" for x in arrays):
        raise ValueError("over must hold numbers. Runs of unequal size need a loop instead.")
    if len(lengths := {x.shape[:1] for x in arrays}) != 1 or lengths & {(), (0,)}:
        shapes = [x.shape for x in arrays]
        raise ValueError(
            f"over must be a whole number, or arrays that share a leading axis, not {shapes}."
        )
    return np.arange(len(arrays[0])), over

"""A pytree of parameters as one flat vector with named entries."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sokolstat.core.loops import is_traced
from sokolstat.core.precision import as_float


class Layout:
    """The structure and shapes of the parameters. Equal layouts are one object."""

    def __init__(self, structure: Any, shapes: tuple, keys: tuple | None, labels: tuple) -> None:
        self.structure, self.shapes, self.keys, self.labels = structure, shapes, keys, labels
        self.ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
        self.size: int = self.ends[-1]

    def __reduce__(self) -> tuple:
        return _layout, (self.structure, self.shapes, self.keys, self.labels)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        paths = jax.tree.leaves_with_path(self.structure.unflatten(range(len(self.shapes))))
        return self.labels or tuple(
            path_name(path, "params") + (str(list(index)) if index else "")
            for (path, _), shape in zip(paths, self.shapes, strict=True)
            for index in np.ndindex(shape)
        )

    def unflatten(self, vector: Any) -> Any:
        """The pytree of the last axis of `vector`; leading axes are kept."""
        pieces = zip(self.ends, self.ends[1:], self.shapes, strict=False)
        batch = vector.shape[:-1]
        leaves = (vector[..., a:b].reshape(batch + shape) for a, b, shape in pieces)
        return self.ordered(self.structure.unflatten(leaves))

    def ordered(self, tree: Any) -> Any:
        """A dictionary in the order of the start, which JAX would have sorted."""
        return tree if self.keys is None else {key: tree[key] for key in self.keys}

    def positions(self, keys: Any, option: str) -> list[int]:
        """The entries that names or positions pick. The name of an array picks all of it."""
        found = []
        for key in [keys] if isinstance(keys, str | int) else keys:
            if isinstance(key, str):
                inside = (f"{key}[", f"{key}.")
                picked = [j for j, n in enumerate(self.names) if n == key or n.startswith(inside)]
            else:
                whole = isinstance(key, int | np.integer) and not isinstance(key, bool)
                picked = [int(key)] if whole and self.keys is None and 0 <= key < self.size else []
            if not picked:
                raise ValueError(f"{option} names {key!r}, but the parameters are {self.names}.")
            found += picked
        return list(dict.fromkeys(found))

    def spread(self, value: Any, default: float, option: str, dtype: DTypeLike) -> Any:
        """One number for each entry: from one for all, from some by name, or from a like pytree."""
        xp = jnp if is_traced(value) else np
        value = value.to_dict() if hasattr(value, "to_dict") else value
        if isinstance(value, Mapping):
            vector = xp.full(self.size, default, dtype)
            named = jax.tree.leaves_with_path(dict(value), lambda x: isinstance(x, list | tuple))
            for path, part in named:
                key = getattr(path[0], "key", None)
                position = isinstance(key, int) and len(path) == 1 and self.keys is None
                key = key if position else path_name(path, "")
                places = self.positions(key, option)
                numbers = _fitted(_numbers(part, default, option, dtype), len(places), option)
                vector = _put(vector, places, numbers)
            return vector
        try:
            parts = zip(self.structure.flatten_up_to(value), self.shapes, strict=True)
        except ValueError, TypeError:
            if self.keys is not None and len(_numbers(value, default, option, dtype)) > 1:
                raise ValueError(f"start is a dictionary, so give {option} by name.") from None
            parts = [(value, (self.size,))]
        return xp.concatenate(
            [_fitted(_numbers(x, default, option, dtype), math.prod(s), option) for x, s in parts]
        )


def path_name(path: tuple, root: str) -> str:
    """`a.b[0]` for a path into a pytree. `root` stands before a leading position."""
    text = "".join(
        str(key) if hasattr(key, "idx") else f".{jax.tree_util.keystr((key,), simple=True)}"
        for key in path
    )
    return text[1:] if text.startswith(".") else root + text


def _numbers(value: Any, default: float, option: str, dtype: DTypeLike) -> Any:
    leaves = jax.tree.leaves(value, lambda x: x is None)
    return ravel([as_float(default if x is None else x, option, dtype) for x in leaves])


def _fitted(numbers: Any, size: int, option: str) -> Any:
    if len(numbers) not in (1, size):
        raise ValueError(f"{option} gives {len(numbers)} numbers for {size} parameters.")
    return numbers.repeat(size // len(numbers))


def _put(vector: Any, places: list[int], numbers: Any) -> Any:
    if isinstance(vector, Array):
        return vector.at[np.array(places)].set(numbers)
    vector[places] = numbers
    return vector


def ravel(leaves: list) -> Any:
    xp = jnp if is_traced(leaves) else np
    return xp.concatenate([leaf.reshape(-1) for leaf in leaves])


@functools.cache
def _layout(structure: Any, shapes: tuple, keys: tuple | None, labels: tuple) -> Layout:
    return Layout(structure, shapes, keys, labels)


def relabelled(layout: Layout, labels: tuple[str, ...]) -> Layout:
    """The same layout with these names for its entries."""
    return _layout(layout.structure, layout.shapes, layout.keys, labels)


def flatten(tree: Any, name: str, dtype: DTypeLike) -> tuple[Any, Layout]:
    """The parameters as a vector, and their layout. A pandas series counts as a dictionary."""
    tree = tree.to_dict() if hasattr(tree, "to_dict") else tree
    (leaves, structure), keys = jax.tree.flatten(tree), tuple(tree) if type(tree) is dict else None
    if type(tree) is np.ndarray and tree.size and tree.dtype == dtype:  # the usual cases, quickly
        return tree.flatten(), _layout(structure, (tree.shape,), None, ())
    if leaves and all(type(leaf) in (float, int) for leaf in leaves):
        return np.array(leaves, dtype), _layout(structure, ((),) * len(leaves), keys, ())
    leaves = [as_float(leaf, name, dtype) for leaf in leaves]
    if not any(leaf.size for leaf in leaves):
        raise ValueError(f"{name} must hold at least one number, got {tree!r}.")
    return ravel(leaves), _layout(structure, tuple(leaf.shape for leaf in leaves), keys, ())

"""What a user's function sees of a frame, and of a column that holds no numbers."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sokolstat.core.report import listed

MOST_LABELS = 1000


@jax.tree_util.register_pytree_with_keys_class
class Record(dict):
    """A frame's columns in their order, by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no column {name!r}; the columns are {list(self)}.")
        return self[name]

    def tree_flatten_with_keys(self) -> tuple:
        return [(jax.tree_util.DictKey(key), x) for key, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple, columns: Any) -> Record:
        return cls(zip(keys, columns, strict=True))


@jax.tree_util.register_pytree_with_keys_class
class Text:
    """Text or dates, as codes. It can be compared with a label, and complains of anything else."""

    def __init__(self, codes: Any, labels: tuple | None, complaint: str) -> None:
        self.codes, self.labels, self.complaint = codes, labels, complaint

    def tree_flatten_with_keys(self) -> tuple:
        return [(jax.tree_util.GetAttrKey("codes"), self.codes)], (self.labels, self.complaint)

    @classmethod
    def tree_unflatten(cls, static: tuple, children: Any) -> Text:
        return cls(children[0], *static)

    def __eq__(self, label: Any) -> Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self.labels is None or not isinstance(label, str):
            self.refuse()
        if label not in self.labels:
            raise ValueError(f"No row has the label {label!r}. That column has {self._shown}.")
        return jnp.equal(self.codes, self.labels.index(label))

    def __ne__(self, label: Any) -> Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        return ~(self == label)

    @property
    def _shown(self) -> str:
        return listed(repr(label) for label in self.labels or () if label is not None)

    def coded_like(self, old: Text, name: str) -> Text:
        """These rows in the codes of a fit's data. Any other label would pass for the baseline."""
        places = {label: j for j, label in enumerate(old.labels or ())}
        if self.labels is None or np.isnan(self.codes).any():
            raise ValueError(f"{name} must hold one of {old._shown} in every row.")
        if unseen := [repr(label) for label in self.labels if label not in places]:
            raise ValueError(f"{name} holds {listed(unseen)}, but the fit saw only {old._shown}.")
        codes = np.array([places[label] for label in self.labels], self.codes.dtype)
        return Text(codes[self.codes.astype(int)], old.labels, old.complaint)

    def refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise ValueError(self.complaint)

    __jax_array__ = __array__ = __index__ = __getitem__ = __neg__ = __bool__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __lt__ = __le__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __gt__ = __ge__ = refuse

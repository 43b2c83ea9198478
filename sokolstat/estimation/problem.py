"""What fitting and inference need from a model with its data."""

from typing import Any, NamedTuple, Protocol, Self

from jax import Array

from sokolstat.solvers.damped import Box, Limits, Minimum


class Frame(NamedTuple):
    """Coordinates in which the curvature is near the identity, so that inference keeps its digits.

    Parameters move by `basis @ u`, and equations are combined by `left.T`. Both are constants,
    with zeros for the parameters held at a bound.
    """

    basis: Array
    left: Array


class Problem(Protocol):
    """A pytree whose estimate is a root of `gradient`, the sum of its rows' `scores`."""

    @property
    def kind(self) -> str: ...
    @property
    def rows(self) -> int: ...

    def observed(self) -> Array:
        """How many observations with weight each row holds."""
        ...

    def valid(self) -> Array: ...

    def arrays(self) -> dict[Any, Any]:
        """The data that the fit reads, by name."""
        ...

    def take(self, index: Any) -> Self:
        """The problem on some of its rows."""
        ...

    def padded(self) -> Self:
        """The problem with rows that count for nothing, at a length that many share."""
        ...

    def repeated(self, counts: Array) -> Self:
        """The problem with each row counted so many times."""
        ...

    def settled(self, theta: Array) -> Self:
        """The problem with any scale that it estimates fixed at its value at `theta`."""
        ...

    def terms(self, theta: Array) -> Array:
        """What each row adds to the value or the equations."""
        ...

    def value(self, theta: Array) -> Array: ...
    def gradient(self, theta: Array) -> Array: ...
    def scores(self, theta: Array) -> Array: ...

    def minimise(
        self, start: Array, box: Box | None, limits: Limits, *, careful: bool, record: int = 0
    ) -> Minimum: ...

    def frame(self, minimum: Minimum) -> Frame: ...

    def leave_out(self, theta: Array, frame: Frame, scores: Array) -> tuple[Array, Array]:
        """The rows' scores in the frame as if each had been left out, and their leverages."""
        ...

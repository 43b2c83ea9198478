"""What all pictures share."""

from collections.abc import Callable
from typing import Any

# Returns the figure to draw on, given the size in inches that would suit.
Canvas = Callable[[float, float], Any]

POSITIVE, NEGATIVE, INK = "#b2182b", "#2166ac", "#333333"

# Keywords for any text that holds the user's names, where `$` is not mathematics.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

"""What a benchmark consists of."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

CASES = {}
ALL_WAYS = ("frame", "jit", "vmap", "grad")


def key():
    return jax.random.key(0)


def rng():
    return np.random.default_rng(2027)


def relative_gap(ours, theirs):
    ours, theirs = np.ravel(ours), np.ravel(theirs)
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def as_frame(data):
    return pd.Series(data) if data.ndim == 1 else pd.DataFrame(data).add_prefix("x")


@dataclass
class Job:
    """One input. `ours` and each peer map `data` to the numbers that are compared."""

    size: str
    data: np.ndarray
    ours: Callable
    peers: dict[str, Callable] = field(default_factory=dict)
    ways: tuple[str, ...] = ALL_WAYS  # in which `ours` can be called
    gap: Callable | None = relative_gap  # None where the peer answers a different question
    share: float = 1.0  # of the work, that the peers are timed on


def case(name, *sizes):
    """Register a function from a size to a `Job`. The name begins with the public one."""

    def register(make):
        CASES[name] = make, [size if isinstance(size, tuple) else (size,) for size in sizes]
        return make

    return register


class Timed(NamedTuple):
    """The answer of another program, and the time that it took there."""

    value: np.ndarray
    seconds: float


def in_r(name, library, call, answer, **tables):
    """A peer in R, if that is installed. It is timed inside R, without reading the data."""

    def run(_):
        with tempfile.TemporaryDirectory() as folder:
            lines = [f"suppressMessages(library({library}))"]
            for label, table in tables.items():
                np.asarray(table, float).T.tofile(Path(folder, label))
                read = f'readBin("{label}", "double", {table.size})'
                lines.append(f"{label} <- drop(matrix({read}, {len(table)}))")
            lines += [
                f"once <- function() {{t <- Sys.time(); fit <<- {call}; difftime(Sys.time(), t, "
                'units = "secs")}',
                "seconds <- once(); if (seconds < 3) seconds <- min(once(), once())",
                f'writeBin(c(as.numeric(seconds), {answer}), "out")',
            ]
            Path(folder, "peer.R").write_text("\n".join(lines))
            subprocess.run(["Rscript", "peer.R"], cwd=folder, check=True, capture_output=True)
            out = np.fromfile(Path(folder, "out"))
        return Timed(out[1:], out[0])

    return {name: run} if shutil.which("Rscript") else {}

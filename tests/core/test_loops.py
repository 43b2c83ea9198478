import io
import sys

import jax
import numpy as np

from sokolstat.core import loops
from sokolstat.core.loops import scan


class Terminal(io.StringIO):
    def isatty(self):
        return True


@jax.jit
def accumulate(factor, total, item):
    return total + factor * item, total


def test_a_terminal_sees_progress_unless_the_call_is_traced(monkeypatch):
    def run(factor):
        return scan(accumulate, factor, np.float64(0), np.arange(4.0), label="sums")

    bar, terminal = loops.tqdm, Terminal()
    monkeypatch.setattr(loops, "tqdm", lambda items, **kw: bar(items, **kw | {"delay": 0}))
    monkeypatch.setattr(sys, "stderr", terminal)
    assert jax.jit(run)(2.0).tolist() == [0, 0, 2, 6]
    assert not terminal.getvalue()
    assert run(2.0).tolist() == [0, 0, 2, 6]
    assert "sums" in terminal.getvalue()

"""Every notebook runs cleanly in a Jupyter kernel, and shows each picture once."""

import os
import re
from pathlib import Path

import jupytext
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Executes a notebook, raising on any error, and returns its code cells."""
    monkeypatch.delenv("MPLBACKEND", raising=False)  # it would replace the inline backend
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    def cells(text):
        notebook = jupytext.reads(text, "py:percent")
        NotebookClient(notebook, kernel_name="python3", timeout=600).execute(cwd=tmp_path)
        return [cell for cell in notebook.cells if cell.cell_type == "code"]

    return cells


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", ())]


def stream(cell, name):
    return "".join(output.text for output in cell.outputs if output.get("name") == name)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.py")), ids=lambda path: path.stem)
def test_the_notebook_runs_cleanly(path, run):
    cells = run(path.read_text(encoding="utf-8"))
    for cell in cells:
        # A progress bar redraws after a carriage return, and appears only on a slow machine.
        assert not re.sub(r"\r.*", "", stream(cell, "stderr")).strip(), cell.source
        printed = "\n".join([stream(cell, "stdout"), *shown(cell, "text/plain")])
        assert not re.search(r"\bnan\b", printed, re.I), cell.source
        drawn = len(re.findall(r"\b(?:ss\.plot|plt\.figure|plt\.subplots)\(", cell.source))
        assert len(shown(cell, "image/png")) == drawn, cell.source
    pictures = [picture for cell in cells for picture in shown(cell, "image/png")]
    assert len(set(pictures)) == len(pictures) > 0


def test_pictures_appear_once_and_in_order(run):
    first = """import sokolstat as ss
ss.enable_x64()
ou = ss.sde.OrnsteinUhlenbeck([[-1, 0], [2, -1]], noise_cov=[[1, 0], [0, 1]])
def picture(width):
    figure = ss.plot(ou.graph())
    figure.set_size_inches(width, 3)
    return figure
picture(3)"""
    widths = {
        first: [300],
        "kept = picture(4)": [400],
        "kept": [400],
        "picture(3)\npicture(4)\npicture(5)": [300, 400, 500],
        "display(picture(3))": [300],
        "from matplotlib import pyplot\nplain = pyplot.figure(figsize=(2, 2)).subplots()": [200],
    }
    cells = run("".join(f"# %%\n{source}\n\n" for source in widths))
    for cell, expected in zip(cells, widths.values(), strict=True):
        found = re.findall(r"size (\d+)x", "".join(shown(cell, "text/plain")))
        assert list(map(int, found)) == expected, cell.source
        assert len(shown(cell, "image/png")) == len(expected), cell.source

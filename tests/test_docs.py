"""Every example in the manual runs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", [page for page, blocks in EXAMPLES.items() if blocks])
def test_the_examples_run(page):
    namespace = {}
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), namespace)
    assert "ss" in namespace

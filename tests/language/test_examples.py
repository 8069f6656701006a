"""The tutorials and the manual's own examples."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/tutorial_*.py")), ids=lambda path: path.stem)
def test_tutorial(backend, path):
    runpy.run_path(str(path))["check"]()


def test_the_manual(backend, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/language.md").read_text(), re.DOTALL)
    assert len(blocks) > 3
    (tmp_path / "manual.py").write_text("\n".join(blocks))
    runpy.run_path(tmp_path / "manual.py")

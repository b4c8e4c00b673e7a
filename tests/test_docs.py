"""Every Python block of the README and the manual runs, and the reference is complete."""

import re
from pathlib import Path
from typing import get_args

import pytest

import polars_cyclic as cy
from polars_cyclic import _limits
from polars_cyclic._errors import ErrorCode

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / page).read_text(encoding="utf-8"), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or is not closed"
    for block in blocks:
        # Blank lines make a traceback point at the line of the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(ROOT / page), "exec"), names)


def test_api_page_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^::: polars_cyclic\.(\w+)$", page, re.MULTILINE)) == set(cy.__all__)


def test_limits_page_states_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    stated = re.findall(r"^\| (.+) \| ([\d,]+) \|$", page, re.MULTILINE)
    limits = [value for value in vars(_limits).values() if isinstance(value, _limits.Limit)]
    assert stated == [(limit.description, f"{limit.maximum:,}") for limit in limits]


def test_pipeline_page_lists_every_error_code():
    page = (ROOT / "docs" / "data-engineer.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| `cy\.\w+Error` \|.*\| (.*) \|$", page, re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(cells))) == set(get_args(ErrorCode.__value__))

import re
from pathlib import Path

import pytest
from layers.harness import highest_precision  # noqa: F401

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
MARKS = {"onnx.md": pytest.mark.oracle, "equinox-keras.md": pytest.mark.oracle, "tutorial.md": pytest.mark.training}


@pytest.mark.devices(1)  # The page on scaling uses as many devices as there are.
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, ()))
        for page in PAGES
        if b"```python" in page.read_bytes()
    ],
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    blocks = list(PYTHON_BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or not closed, so it would not run"
    for block in blocks:
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # So that a traceback points into the page.
        exec(compile(lines_above + block[1], str(page), "exec"), namespace)

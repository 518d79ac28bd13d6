"""Every Python block of the README and the manual runs, and the manual lists every public name."""

import importlib
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

import jaxonehot

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(?:python|py)\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks(text):
    """Each block's code, behind as many blank lines as make a traceback point into the page."""
    for match in FENCE.finditer(text):
        yield "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])


def test_blocks_are_found_with_their_line_numbers():
    text = '```python\na\n```\n```sh\nb\n```\n- item\n  ```python title="c"\n  c\n  ```\n'
    assert list(blocks(text)) == ["\na\n", "\n" * 8 + "c\n"]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if FENCE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_page_runs(page, monkeypatch, tmp_path):
    # Dataclasses and pickle look a class's module up by its name.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Importing Keras writes its settings there.
    for block in blocks(page.read_text("utf-8")):
        exec(compile(block, page, "exec"), vars(module))


PUBLIC = {
    name: value
    for name, value in vars(jaxonehot).items()
    if not name.startswith("_") and not isinstance(value, types.ModuleType)
}


def test_every_public_function_has_a_doctest():
    """The short suite counts on them."""
    functions = {name: value for name, value in PUBLIC.items() if callable(value)}
    lacking = {name for name, value in functions.items() if ">>>" not in value.__doc__}
    assert not lacking


def test_api_page_lists_every_public_name():
    public = [f"jaxonehot.{name}" for name in PUBLIC]
    for module in ["jaxonehot.nnx", "jaxonehot.linen", "jaxonehot.equinox", "jaxonehot.native"]:
        public += [f"{module}.{name}" for name in importlib.import_module(module).__all__]
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(public)

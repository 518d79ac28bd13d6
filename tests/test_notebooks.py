"""What each notebook's set-up cell asks of pip. `make test-colab` runs one against the real pip."""

import importlib.metadata
import json
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

FOLDER = Path(__file__).parent.parent / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
COLAB = {"jax": "0.7.2", "numpy": "2.1.3"}


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def cells(request):
    return json.loads(request.param.read_text("utf-8"))["cells"]


@pytest.fixture
def set_up(cells, monkeypatch, tmp_path):
    """Runs the cell in an empty folder, with the given packages, and returns pip's arguments."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "google.colab", raising=False)
    *lines, last = cells[1]["source"]
    assert last.startswith("%pip install ")

    def run(versions, source=""):
        packages = [SimpleNamespace(name=name, version=versions[name]) for name in versions]
        monkeypatch.setattr(importlib.metadata, "distributions", lambda: packages)
        names = {}
        exec("".join(lines).replace('SOURCE = ""', f"SOURCE = {source!r}"), names)
        # IPython evaluates what stands in braces.
        return shlex.split(re.sub(r"\{(.*)\}", lambda braces: eval(braces[1], names), last))

    return run


def test_the_title_comes_first(cells):
    assert cells[0]["cell_type"] == "markdown"
    assert cells[0]["source"][0].startswith("# ")


def test_the_loaded_numpy_stays_and_the_plugin_moves_with_jax(set_up):
    for plugins, extras in [
        ({}, []),
        ({"jax-cuda12-plugin": "0.7.2"}, ["jax[cuda12]"]),
        ({"jax-cuda13-plugin": "0.11.1"}, ["jax[cuda13]"]),
        ({"libtpu": "0.0.21"}, ["jax[tpu]"]),
    ]:
        arguments = set_up(COLAB | plugins, source="my files/jaxonehot.zip")
        assert {"numpy==2.1.3", "my files/jaxonehot.zip"} <= set(arguments)
        assert [argument for argument in arguments if argument.startswith("jax[")] == extras


def test_where_the_package_comes_from(set_up, monkeypatch):
    with pytest.raises(AssertionError, match="set SOURCE"):
        set_up(COLAB)

    files = SimpleNamespace(upload=lambda: {"upload.whl": b""})
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "google.colab.files", files)
    assert "upload.whl" in set_up(COLAB)
    assert "upload.whl" not in set_up(COLAB | {"jaxonehot": "0.1.0"})

    monkeypatch.chdir(FOLDER)
    assert {"..", "upload.whl"} & set(set_up(COLAB)) == {".."}

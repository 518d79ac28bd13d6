"""Run the notebooks, each in a new kernel and an empty folder, and check what they print.

By default they run at a small size and the files are left alone. `--save` runs them at full size
and stores their outputs. `--colab` starts each kernel as Colab's is: with NumPy imported, and with
a `google.colab` whose upload dialog gives a zip of the last commit.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parent.parent
SET_UP = 1  # The cell after the title.

AS_ON_COLAB = """
import sys
import types

import numpy

sys.modules["google.colab"] = types.SimpleNamespace(output=None)  # JAX imports this name.
sys.modules["google.colab.files"] = types.SimpleNamespace(upload=lambda: {"upload.zip": b""})
"""


def execute(notebook, is_colab):
    metadata = nbformat.from_dict(notebook.metadata)  # A run adds this machine's versions.
    with tempfile.TemporaryDirectory() as folder:
        if is_colab:
            archive = Path(folder, "upload.zip")
            subprocess.run(["git", "archive", "--output", archive, "HEAD"], cwd=ROOT, check=True)
            notebook.cells[0] = nbformat.v4.new_code_cell(AS_ON_COLAB)
        NotebookClient(
            notebook,
            timeout=600,
            record_timing=False,
            coalesce_streams=True,
            extra_arguments=["--log-level=ERROR"],
        ).execute(cwd=folder)
    notebook.metadata = metadata


def outputs(notebook):
    """Those of every cell after the set-up, where pip may speak."""
    return [output for cell in notebook.cells[SET_UP + 1 :] for output in cell.get("outputs", [])]


def check_plots(notebook, path):
    if not any("image/png" in output.get("data", {}) for output in outputs(notebook)):
        sys.exit(f"{path.name} shows no plot.")


def check_fit_to_save(notebook, path):
    for output in outputs(notebook):
        if output.get("name") == "stderr":
            sys.exit(f"{path.name} was not saved, since it warned:\n{output.text}")


def run(path, save, is_colab):
    start, notebook = time.perf_counter(), nbformat.read(path, as_version=4)
    if not save:
        check_plots(notebook, path)  # Among the saved outputs.
    execute(notebook, is_colab)
    check_plots(notebook, path)
    if save:
        check_fit_to_save(notebook, path)
        notebook.cells[SET_UP].outputs = []
        nbformat.write(notebook, path)
    print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="default: all of notebooks/")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--save", action="store_true", help="run at full size, and keep outputs")
    mode.add_argument("--colab", action="store_true", help="start each kernel as Colab does")
    arguments = parser.parse_args()
    paths = arguments.paths or sorted(ROOT.glob("notebooks/*.ipynb"))
    os.environ["JAXONEHOT_SMALL"] = "" if arguments.save else "1"
    # Saved outputs hold timings, so those runs must not share the machine.
    with ThreadPoolExecutor(1 if arguments.save else 2) as pool:
        list(pool.map(lambda path: run(path, arguments.save, arguments.colab), paths))


if __name__ == "__main__":
    main()

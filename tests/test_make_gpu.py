"""How `make gpu` ends when it cannot do its work. CI rehearses the runs that succeed."""

import os
import subprocess
import sys
from pathlib import Path

RUNNER = Path(__file__).parent.parent / ".ci" / "run_gpu.py"


def run(*arguments):
    return subprocess.run(
        [sys.executable, RUNNER, *arguments],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


def test_without_a_gpu_it_stops_and_says_so(tmp_path):
    result = run("demo", "--out", tmp_path / "results")
    assert result.returncode == 1
    assert "JAX finds no GPU" in result.stderr
    assert "PLATFORM=cpu" in result.stderr
    assert not (tmp_path / "results").exists()


def test_a_part_that_is_cut_short_keeps_its_log_and_lets_the_next_start(tmp_path):
    (tmp_path / "bench.txt").write_text("An earlier run.\n")
    result = run("bench", "demo", "--platform", "cpu", "--minutes", "0.002", "--out", tmp_path)
    assert result.returncode == 1
    assert (tmp_path / "bench.txt").read_text().startswith("An earlier run.\n")
    for part in "bench", "demo":
        log = (tmp_path / f"{part}.txt").read_text()
        assert "no GPU; jax " in log
        assert f"== {part}: out of time" in log

import jax
import pytest

from jaxonehot._kernels import gpu
from jaxonehot._kernels.dispatch import BACKENDS


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.cpu_only), "accelerator"])
def form(request, monkeypatch):
    """Run a test with the CPU's algorithms, and again with those that a GPU gets."""
    if request.param == "cpu":
        yield
        return
    monkeypatch.setitem(BACKENDS, "cpu", gpu.BACKEND)
    with jax.default_matmul_precision("float32"):  # Part of every compilation cache's key.
        yield

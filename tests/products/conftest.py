import jax
import pytest

from jaxonehot._products import rules


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.cpu_only), "accelerator"])
def form(request, monkeypatch):
    """Run a test with the CPU's algorithms, and again with those that a GPU gets."""
    if request.param == "cpu":
        yield
        return
    compute = rules._compute
    monkeypatch.setattr(rules, "_compute", lambda kind, pull, _, *a: compute(kind, pull, False, *a))
    rules._compiled.clear_cache()
    with jax.default_matmul_precision("float32"):  # Part of every compilation cache's key.
        yield
    rules._compiled.clear_cache()

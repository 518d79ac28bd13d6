"""Settings shared by the tests and the doctests."""

import contextlib
import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import gpu_kernels, no_core

pytest_plugins = ["tests.skips", "tests.short_suite"]

# A rehearsal of `make gpu` asks for one device.
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 8)))
# A GPU's default float32 matmul keeps ten mantissa bits, too few for a dense oracle.
jax.config.update("jax_default_matmul_precision", "highest")
# JAX's caches hold gigabytes of small objects, which Python would walk for much of the run.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, optax=optax, joh=joh)


@pytest.fixture(autouse=True)
def _leak_checker(request):
    """It turns JAX's caches off and so is five times slower: too slow for every test."""
    is_doctest = isinstance(request.node, pytest.DoctestItem)
    if not (is_doctest or request.path.parent.name == "scenarios"):
        yield
        return
    gc.freeze()  # The checker collects garbage often, and would walk the whole heap each time.
    with jax.check_tracer_leaks(True):
        yield
    gc.unfreeze()


def pytest_runtest_teardown(item, nextitem):
    # Each compiled program holds memory maps, of which a process has only 65,530.
    if nextitem is not None and nextitem.path.parent != item.path.parent:
        jax.clear_caches()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["cpu", "gpu"])
def branches(request):
    """Run a test twice: as it is, and with the kernels of the GPU back end."""
    with gpu_kernels() if request.param == "gpu" else contextlib.nullcontext():
        yield


@pytest.fixture(params=["default", "no core"])
def with_and_without_core(request):
    """The core hides the copies that XLA's own kernels may cause, so a cost is checked on both."""
    with no_core() if request.param == "no core" else contextlib.nullcontext():
        yield

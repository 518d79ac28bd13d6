"""`grad`, `sparsify` and the optimizers, compiled for an H100."""

import re

import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from tests.helpers import MB, spec
from tests.optimizers.test_accumulate import large_step as accumulating_step
from tests.optimizers.test_lazy import RULES, headline_step, two_table_step
from tests.sparsify.forms import SPARSE
from tests.sparsify.test_forms import donated_step
from tests.sparsify.test_frameworks import LARGE_STEPS


def test_adam_step_costs_its_batch_sorts_and_has_no_loop(h100):
    compiled = h100.compile(*headline_step(), donate_argnums=(0, 1))
    assert compiled.temp_bytes < 16 * MB
    assert compiled.loops == 0
    assert re.search(r"\bsort\(|Sort", compiled.text)


def test_bags_have_no_loop(h100):
    tx, table = joh.lazy(optax.adagrad(0.1)), spec(10**6, 64)

    def step(table, squares, ids):
        grads = joh.grad(lambda W: ((joh.MultiHot(ids, 10**6) @ W) ** 2).sum())(table)
        return tx.step(grads, (optax.ScaleByRssState(squares), optax.EmptyState()), table)

    compiled = h100.compile(
        step, table, table, spec(1024, 32, dtype=jnp.int32), donate_argnums=(0, 1)
    )
    a_row_for_each_id = 1024 * 32 * 64 * 4
    assert (compiled.loops, compiled.temp_bytes < 5 * a_row_for_each_id) == (0, True)


@pytest.mark.parametrize("name", SPARSE)
def test_no_form_of_lookup_copies_a_table(name, h100):
    step = donated_step(SPARSE[name], joh.lazy(optax.sgd(0.1, momentum=0.9)))
    assert h100.compile(*step, donate_argnums=(0, 1)).temp_bytes < MB


@pytest.mark.parametrize("name", LARGE_STEPS)
def test_no_framework_copies_a_table(name, h100):
    assert h100.compile(*LARGE_STEPS[name](), donate_argnums=0).temp_bytes < 8 * MB


@pytest.mark.filterwarnings("ignore:On a CPU this version of JAX")
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("fused, dtype", [(False, jnp.float32), (True, jnp.bfloat16)])
def test_no_optimizer_copies_a_table(name, fused, dtype, h100):
    step = two_table_step(RULES[name], fused, (2048,), dtype)
    compiled = h100.compile(*step, donate_argnums=(0, 1))
    assert (compiled.loops, compiled.temp_bytes < 16 * MB) == (0, True)


def test_accumulate(h100):
    compiled = h100.compile(*accumulating_step(), donate_argnums=(0, 1))
    assert (compiled.loops, compiled.temp_bytes < 16 * MB) == (0, True)


def test_row_sparse_and_sparsify(h100):
    def compute(table, ids):
        rows = joh.sparsify(jnp.dot)(joh.concatenate([joh.OneHot(ids, 10**6)] * 2), table)
        g = joh.RowSparse(jnp.tile(ids, 2), rows, table.shape)
        return joh.todense((g + 2 * g).coalesce())

    compiled = h100.compile(compute, spec(10**6, 64), spec(4096, dtype=jnp.int32))
    assert (compiled.loops, compiled.temp_bytes < 16 * MB) == (0, True)

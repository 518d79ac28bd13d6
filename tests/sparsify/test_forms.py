import jax
import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, largest_value, spec, temp_bytes
from tests.sparsify.forms import DENSE, SPARSE, loss_of

IDS = jnp.array([[3, 0, 3], [8, 1, 1], [5, 10, 0], [2, 3, 7]])


@pytest.fixture
def W(rng):
    return jnp.asarray(rng.normal(size=(11, 4)), jnp.float32)


def both_gradients(loss, W, ids, **options):
    compare = lambda W, ids: (
        joh.value_and_grad(loss, **options)(W, ids),
        jax.value_and_grad(loss)(W, ids),
    )
    return jax.jit(compare)(W, ids)


@pytest.mark.parametrize("name", SPARSE)
def test_lookup_gives_the_right_sparse_gradient(name, W):
    ours, expected = both_gradients(loss_of(SPARSE[name]), W, IDS, sparse=True)
    assert isinstance(ours[1], joh.RowSparse)
    assert_close(joh.todense(ours), expected, atol=2e-3 if name == "cast" else 1e-5)


@pytest.mark.parametrize("name", DENSE)
def test_dense_use_gives_the_right_dense_gradient_or_an_error(name, W):
    loss = loss_of(DENSE[name])
    assert_close(*both_gradients(loss, W, IDS), atol=1e-5)
    with pytest.raises(ValueError, match=r"that of W is made dense by `\w+`"):
        jax.eval_shape(joh.grad(loss, sparse=True), W, IDS)


def donated_step(form, tx):
    def step(W, state, ids):
        loss, grads = joh.value_and_grad(loss_of(form))(W, ids)
        updates, state = tx.update(grads, state, W)
        return optax.apply_updates(W, updates), state, loss

    table = spec(1_000_000, 16)
    return step, table, jax.eval_shape(tx.init, table), spec(4, 3, dtype=jnp.int32)


@pytest.mark.parametrize("name", SPARSE)
def test_gradient_builds_no_table(name):
    gradient = joh.value_and_grad(loss_of(SPARSE[name]))
    # A custom rule is given the whole table. XLA then fuses the flip into its lookup.
    size_of = temp_bytes if name == "flipped, custom lookup" else largest_value
    assert size_of(gradient, spec(1_000_000, 16), IDS) < MB / 10


# XLA copies a table if it cannot order all the reads before the write. That depends on how the
# rows are read, and on the control flow around the reads.
COMPILED = [
    *("index", "one-hot", "multi-hot", "ragged bags", "summed bags", "twice", "fixed id"),
    *("window", "entries", "nested scan", "carried table", "switch", "cond in scan"),
    *("cond in checkpoint", "custom_vjp lookup", "softplus, pooled", "reshaped rows"),
]


@pytest.mark.parametrize("name", COMPILED)
def test_donated_step_copies_no_table(name, with_and_without_core):
    step = donated_step(SPARSE[name], joh.lazy(optax.sgd(0.1, momentum=0.9)))
    assert temp_bytes(*step, donate_argnums=(0, 1)) < MB

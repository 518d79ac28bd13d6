"""`SparseLinear` and `EmbeddingBag` in each framework."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxonehot as joh
import jaxonehot.equinox
import jaxonehot.linen
import jaxonehot.nnx
from tests.encoding.forms import CLASSES, FORMS, ROWS, dense_of, normal, pad
from tests.helpers import assert_close
from tests.layers.frameworks import FRAMEWORKS, arrays

each_framework = pytest.mark.parametrize("make", FRAMEWORKS)
TABLE = normal(CLASSES, 3)


@each_framework
def test_sparse_linear_equals_the_dense_layer(make):
    params, apply = make("SparseLinear", CLASSES, 3)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape), params)
    kernel, bias = arrays(params)
    x, dense = FORMS["ragged, weighted"]()
    assert_close(apply(params, x[3]), dense[3] @ kernel + bias)
    loss, grads = jax.jit(joh.value_and_grad(lambda p: jnp.sin(apply(p, x)).sum()))(params)
    expected = jax.value_and_grad(lambda p: jnp.sin(dense @ p[0] + p[1]).sum())([kernel, bias])
    assert isinstance(arrays(grads)[0], joh.RowSparse)
    assert_close((loss, joh.todense(arrays(grads))), expected, atol=1e-5)


@each_framework
def test_initial_values_and_options(make):
    kernel, bias = arrays(make("SparseLinear", 400, 10)[0])
    assert 0.049 < abs(kernel).max() <= 0.05
    assert not bias.any()
    assert arrays(make("EmbeddingBag", 400, 10)[0])[0].std() == pytest.approx(1, abs=0.05)
    params, apply = make("SparseLinear", CLASSES, 3, use_bias=False, param_dtype=jnp.bfloat16)
    (kernel,) = arrays(params)
    assert_close(apply(params, joh.OneHot(2, CLASSES)), kernel[2])
    assert kernel.dtype == jnp.bfloat16


@each_framework
def test_embedding_bag_takes_encodings_or_ids(make):
    params, apply = make("EmbeddingBag", CLASSES, 3, mode="mean", padding=0, pretrained=TABLE)
    counts = dense_of(ROWS) * (np.arange(CLASSES) != 0)
    expected = counts / np.maximum(counts.sum(1, keepdims=True), 1) @ TABLE
    for x in (joh.MultiHot.from_rows(ROWS, CLASSES), pad(ROWS, 0)):
        assert_close(jax.jit(apply)(params, x), expected)
    grads = jax.jit(joh.grad(lambda params: apply(params, x).sum(), sparse=True))(params)
    assert arrays(grads)[0].todense().any(1).tolist() == [False] + [True] * 6


@each_framework
def test_a_frozen_table_stays_bit_for_bit_under_weight_decay(make):
    params, apply = make("EmbeddingBag", CLASSES, 3, pretrained=TABLE, freeze=True)
    x, dense = FORMS["padded, weighted"]()
    tx = joh.lazy(optax.adamw(0.1))

    @jax.jit
    def step(params):
        loss, grads = joh.value_and_grad(lambda params: apply(params, x).sum())(params)
        return loss, optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    loss, params = step(params)
    assert_close(loss, (dense @ TABLE).sum())
    np.testing.assert_array_equal(arrays(params)[0], TABLE)


@each_framework
def test_bad_input_names_the_cause(make):
    params, apply = make("SparseLinear", CLASSES, 3)
    with pytest.raises(TypeError, match="needs a MultiHot or a OneHot, got ndarray"):
        apply(params, np.arange(CLASSES))
    with pytest.raises(Exception, match=r"8 classes|\(8, 3\)"):
        apply(params, joh.OneHot(0, 8))
    with pytest.raises(ValueError, match=r"shape \(7, 4\), got one of shape \(7, 3\)"):
        make("EmbeddingBag", CLASSES, 4, pretrained=TABLE)
    with pytest.raises(ValueError, match="got 'avg'"):
        make("EmbeddingBag", CLASSES, 3, mode="avg")


def test_a_table_needs_a_key_or_its_values():
    with pytest.raises(TypeError, match="rngs="):
        jaxonehot.nnx.EmbeddingBag(3, 2)
    with pytest.raises(TypeError, match="key="):
        jaxonehot.equinox.EmbeddingBag(3, 2)


def test_flax_layers_take_the_parameters_of_the_stock_ones():
    x, dense = FORMS["ragged"]()
    stock, ours = (
        nnx.Linear(7, 3, rngs=nnx.Rngs(0)),
        jaxonehot.nnx.SparseLinear(7, 3, rngs=nnx.Rngs(1)),
    )
    nnx.update(ours, nnx.state(stock))
    assert_close(ours(x), stock(dense))
    params = linen.Dense(3).init(jax.random.key(0), dense)
    assert_close(
        jaxonehot.linen.SparseLinear(3).apply(params, x), linen.Dense(3).apply(params, dense)
    )


@pytest.mark.parametrize("make", FRAMEWORKS[:2])
@pytest.mark.parametrize("name", ["SparseLinear", "EmbeddingBag"])
def test_a_narrow_output_leaves_the_gradient_sparse_and_wide(make, name):
    params, apply = make(name, 2, 1, dtype=jnp.bfloat16)
    x = joh.OneHot(np.zeros(10_000, int), 2)
    loss, grads = jax.jit(joh.value_and_grad(lambda params: apply(params, x).sum()))(params)
    assert loss.dtype == jnp.bfloat16
    assert arrays(grads)[0].todense().tolist() == [[10_000], [0]]

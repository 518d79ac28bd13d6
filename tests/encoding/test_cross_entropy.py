"""`cross_entropy` against PyTorch and Optax, and where those give NaN."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.encoding.forms import CLASSES, FORMS, normal
from tests.helpers import MB, assert_close, spec, temp_bytes

WEIGHTS = np.array([0.5, 2.0, 0.0, 1.0, 3.0, 0.25, 1.5], np.float32)
LOGITS = 3 * np.array(normal(6, CLASSES))


def loss_and_gradient(logits, target, **options):
    def total(logits):
        loss = joh.cross_entropy(logits, target, **options)
        return (loss * (1.0 + jnp.arange(loss.size).reshape(loss.shape))).sum(), loss

    return jax.jit(jax.grad(total, has_aux=True))(jnp.asarray(logits))[::-1]


@pytest.mark.parametrize("kind", ["ids", "probabilities"])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_values_and_gradients_equal_pytorch(rng, kind, reduction):
    torch = pytest.importorskip("torch")
    target, options = np.array([3, -100, 6, 2, 3, 0]), {"padding": -100}
    if kind == "probabilities":
        target, options = rng.dirichlet(np.ones(CLASSES), 6).astype(np.float32), {}
    for smoothing, weights in itertools.product([0.0, 0.2], [None, WEIGHTS]):
        theirs = torch.tensor(LOGITS, requires_grad=True)
        shared = {"label_smoothing": smoothing, "reduction": reduction}
        weight = None if weights is None else torch.tensor(weights)
        loss = torch.nn.functional.cross_entropy(theirs, torch.tensor(target), weight, **shared)
        (loss * (1 + torch.arange(loss.numel()))).sum().backward()
        got = loss_and_gradient(LOGITS, target, class_weights=weights, **shared, **options)
        assert_close(got, (loss.detach().numpy(), theirs.grad.numpy()), atol=1e-5)


def test_each_form_of_target_equals_optax_on_its_dense_array(form):
    x, dense = form
    kept = dense.any(-1)
    divisor = (dense * WEIGHTS).sum() if isinstance(x, joh.OneHot) else kept.sum()

    def ours(logits, x, weights, smoothing):
        options = {"class_weights": weights, "label_smoothing": smoothing}
        return joh.cross_entropy(logits, x, **options, reduction="mean")

    def theirs(logits, smoothing):
        target = optax.smooth_labels(dense, smoothing) * WEIGHTS
        return (optax.softmax_cross_entropy(logits, target) * kept).sum() / divisor

    got = jax.jit(jax.value_and_grad(ours, (0, 3)))(LOGITS, x, WEIGHTS, 0.1)
    assert_close(got, jax.jit(jax.value_and_grad(theirs, (0, 1)))(LOGITS, 0.1), atol=1e-5)


def test_transforms_and_batch_shapes(layout):
    x, dense = layout

    @jax.jit(static_argnums=0)
    def ways(loss, z, x):
        cube = loss(z.reshape(2, 3, 7), x.reshape(2, 3, 7))
        hessian = jax.hessian(lambda z: loss(z, x).sum())(z)
        return cube, jax.vmap(loss)(z, x), jax.jvp(lambda z: loss(z, x), (z,), (z,)), hessian

    expected = ways(optax.softmax_cross_entropy, LOGITS, dense)
    assert_close(ways(joh.cross_entropy, LOGITS, x), expected, atol=2e-5)


def test_gradients_reach_the_target_and_the_class_weights():
    x, dense = FORMS["ragged"]()
    surprise = -np.array(jax.nn.log_softmax(LOGITS))
    loss = lambda t, w: joh.cross_entropy(LOGITS, t, class_weights=w).sum()
    expected = surprise * WEIGHTS, (surprise * dense).sum(0)
    assert_close(jax.jit(jax.grad(loss, (0, 1)))(dense, WEIGHTS), expected)
    by_values = jax.jit(jax.grad(lambda v, w: loss(x.with_values(v), w), (0, 1)))
    rows = np.repeat(np.arange(6), [3, 0, 1, 4, 1, 2])
    assert_close(by_values(np.ones(11), WEIGHTS), (expected[0][rows, x.indices], expected[1]))


@pytest.mark.parametrize(
    "target", [1, np.float32([0, 1, 0]), joh.MultiHot([1, 2], 3, [1.0, 0.0])], ids=type
)
def test_a_class_that_is_ruled_out_adds_nothing(target):
    expected = np.float32(0.3132617), np.float32([0.2689414, -0.2689414, 0])
    assert_close(loss_and_gradient([0, 1, -np.inf], target), expected)


def test_smoothing_passes_over_an_infinite_logit():
    logits = jnp.array([0, 1, -np.inf])
    smoothed = jax.jit(
        lambda s, w: joh.cross_entropy(logits, 1, label_smoothing=s, class_weights=w)
    )
    assert_close(smoothed(0.0, None), np.float32(0.3132617))
    for weights in None, jnp.array([1, 1, 0]), jnp.array([1, 1, 5]):
        assert_close(smoothed(0.1, weights), np.float32(0.3132617 + 0.05))


@pytest.mark.parametrize("weights", [None, [1.0, 2.0]])
def test_a_padded_row_has_no_loss_and_no_gradient_whatever_its_logits(weights):
    logits = np.float32([[0, 1], [-np.inf, -np.inf], [np.nan, np.inf]])
    options = {"label_smoothing": 0.1, "class_weights": weights}
    for reduction in ("none", "mean"):
        for result in loss_and_gradient(logits, [-1] * 3, reduction=reduction, **options):
            np.testing.assert_array_equal(result, 0)
    hessian = jax.jit(jax.hessian(lambda z: joh.cross_entropy(z, [-1] * 3, **options).sum()))
    np.testing.assert_array_equal(hessian(logits), 0)


def test_a_padded_row_does_not_count_in_a_smoothed_mean():
    loss = joh.cross_entropy([[0, 0], [0, 9]], [0, joh.PAD], label_smoothing=0.1, reduction="mean")
    assert_close(loss, np.float32(np.log(2)))


def test_the_mean_of_an_empty_batch_is_zero():
    for target in ([], joh.MultiHot.from_rows([], 3), jnp.zeros((0, 3))):
        assert joh.cross_entropy(jnp.zeros((0, 3)), target, reduction="mean") == 0


def test_large_logits_lose_no_precision():
    expected = np.float32(np.log(2)), np.float32([-0.5, 0.5])
    assert_close(loss_and_gradient([1e30, 1e30], 0, label_smoothing=0.0), expected)
    assert_close(loss_and_gradient([1e6, 1e6], 0), expected)


def test_bfloat16_logits_are_summed_in_float32():
    loss = joh.cross_entropy(jnp.zeros(50_000, jnp.bfloat16), 0)
    assert_close(loss, jnp.bfloat16(np.log(50_000)), rtol=0)


def test_a_bad_id_raises_or_gives_nan_in_its_own_loss():
    with pytest.raises(ValueError, match=r"cross_entropy got id 3 at position \[1\]"):
        joh.cross_entropy(jnp.zeros((2, 3)), [0, 3])
    losses = jax.jit(joh.cross_entropy)(jnp.zeros((3, 3)), jnp.array([0, 3, -2]))
    assert np.isnan(losses).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": [0, 1, 2]}, ValueError, r"ids of shape \(2,\).*Got int64 of shape \(3,\)"),
        ({"target": joh.OneHot([0, 1], 4)}, ValueError, r"Got OneHot of shape \(2, 4\)"),
        ({"target": np.eye(2, 3, dtype=int)}, ValueError, "float probabilities"),
        ({"target": [0.0, 1.0]}, TypeError, "needs integer ids"),
        ({"target": joh.OneHot([0, 1], 3), "padding": 0}, ValueError, "to the constructor"),
        ({"class_weights": [1, 2]}, ValueError, r"3 classes, got shape \(2,\)"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1, got 1.5"),
        ({"reduction": "avg"}, ValueError, "got 'avg'"),
        ({"logits": joh.OneHot([0, 1], 3), "target": np.ones((2, 3))}, TypeError, "comes second"),
        ({"logits": 1.0}, ValueError, "classes on the last axis"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        joh.cross_entropy(**{"logits": jnp.zeros((2, 3)), "target": [0, 1], **arguments})


def test_the_gradient_is_the_only_array_as_large_as_the_logits():
    loss = functools.partial(joh.cross_entropy, label_smoothing=0.1, reduction="mean")
    arguments = spec(512, 32_768), spec(512, dtype=jnp.int32)
    assert temp_bytes(jax.value_and_grad(loss), *arguments) < MB
    assert temp_bytes(loss, *arguments) < MB

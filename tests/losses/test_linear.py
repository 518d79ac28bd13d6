"""`linear_cross_entropy` against `cross_entropy` of the stored logits, and against PyTorch."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxonehot as joh
from tests.encoding.forms import CLASSES, FORMS, normal
from tests.helpers import MB, assert_close, report_of, spec, temp_bytes
from tests.losses.cases import BIAS, HIDDEN, IDS, TABLE

WEIGHTS = np.float32([0.5, 2.0, 0.0, 1.0, 3.0, 0.25, 1.5])
LAYER = HIDDEN, TABLE, BIAS
PROBABILITIES = np.array(jax.nn.softmax(normal(6, CLASSES)))


def ours(hidden, table, bias, target=IDS, block_size=3, **options):
    return joh.linear_cross_entropy(
        hidden, table, target, bias=bias, block_size=block_size, **options
    )


def plain(hidden, table, bias, target=IDS, **options):
    return joh.cross_entropy(hidden @ table.T + bias, target, **options)


def with_gradients(loss, *arguments):
    """The losses, and the gradients of a sum that gives each another weight."""

    def total(*arguments):
        losses = loss(*arguments)
        return (losses * (1.0 + jnp.arange(losses.size).reshape(losses.shape))).sum(), losses

    return jax.jit(jax.grad(total, range(len(arguments)), has_aux=True))(*arguments)[::-1]


def assert_like_plain(use):
    """`use(loss)` gives the same with either loss."""
    assert_close(jax.jit(lambda: use(ours))(), jax.jit(lambda: use(plain))(), 1e-4, 3e-5)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_values_and_gradients_equal_pytorch(reduction):
    torch = pytest.importorskip("torch")
    target = np.where(IDS < 0, -100, IDS).astype(np.int64)
    shared = {"label_smoothing": 0.2, "reduction": reduction}
    layer = [torch.tensor(array, requires_grad=True) for array in LAYER]
    logits = torch.nn.functional.linear(*layer)
    weight = torch.tensor(WEIGHTS)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(target), weight, **shared)
    (loss * (1 + torch.arange(loss.numel()))).sum().backward()
    mine = functools.partial(ours, target=target, padding=-100, class_weights=WEIGHTS, **shared)
    expected = loss.detach().numpy(), tuple(tensor.grad.numpy() for tensor in layer)
    assert_close(with_gradients(mine, *LAYER), expected, atol=2e-5)


@pytest.mark.parametrize("name", ["one-hot", "padded, weighted", "ragged", "view", "probabilities"])
def test_each_form_of_target_with_gradients_for_every_option(name):
    target = FORMS[name]()[0] if name in FORMS else PROBABILITIES
    masses = getattr(target, "values", None) if name in FORMS else target

    def use(loss):
        def mean(hidden, table, bias, weights, smoothing, masses):
            given = target if name in FORMS else masses
            if name in FORMS and masses is not None:
                given = target.with_values(masses)
            options = {"class_weights": weights, "label_smoothing": smoothing}
            return loss(hidden, table, bias, given, reduction="mean", **options)

        return with_gradients(mean, *LAYER, WEIGHTS, 0.1, masses)

    assert_like_plain(use)


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_and_blocks(seed):
    rng = np.random.default_rng(seed)
    batch = [(), (5,), (2, 3), (1,)][seed]
    classes, width = rng.integers(1, 40, 2)
    block_size = [None, 1, int(classes), int(rng.integers(2, 9))][seed]
    ids = rng.integers(classes, size=batch)
    layer = normal(*batch, width, seed=seed), normal(classes, width)
    got = with_gradients(lambda *layer: ours(*layer, None, ids, block_size), *layer)
    assert_close(got, with_gradients(lambda *layer: plain(*layer, 0, ids), *layer), 1e-4, 1e-4)


def summed(loss):
    return lambda *layer: (loss(*layer) ** 2).sum()


def stacked(array):
    return np.stack([array, array[::-1] / 2])


def over_examples(loss):
    return lambda hidden, table, bias: jax.vmap(loss, (0, None, None, 0))(hidden, table, bias, IDS)


def over_tables(loss):
    return lambda hidden, tables, bias: jax.vmap(loss, (None, 0, None))(hidden, tables, bias)


ALL = 0, 1, 2
TRANSFORMS = {
    "jvp": lambda loss: jax.jvp(loss, LAYER, jax.tree.map(np.cos, LAYER)),
    "jacfwd of hidden": lambda loss: jax.jacfwd(loss)(*LAYER),
    "jacfwd of the table": lambda loss: jax.jacfwd(loss, 1)(*LAYER),
    "jacrev of the bias": lambda loss: jax.jacrev(loss, 2)(*LAYER),
    "hessian": lambda loss: jax.hessian(summed(loss), (0, 1))(*LAYER),
    "forward twice": lambda loss: jax.jacfwd(jax.jacfwd(summed(loss), 2), 2)(*LAYER),
    "reverse twice": lambda loss: jax.grad(summed(jax.grad(summed(loss), 1)), ALL)(*LAYER),
    "grad of vmap": lambda loss: with_gradients(over_examples(loss), *LAYER),
    "grad of an ensemble": lambda loss: with_gradients(
        over_tables(loss), HIDDEN, stacked(TABLE), BIAS
    ),
    "vmap of grad": lambda loss: over_examples(jax.grad(loss, ALL))(*LAYER),
    "vmap of targets, twice": lambda loss: jax.vmap(jax.vmap(lambda ids: loss(*LAYER, ids)))(
        stacked(stacked(IDS).astype(np.int32)).astype(np.int32)
    ),
    "checkpoint": lambda loss: with_gradients(jax.checkpoint(loss), *LAYER),
    "scan": lambda loss: with_gradients(
        lambda hidden, *rest: jax.lax.map(lambda h: loss(h, *rest), hidden),
        stacked(HIDDEN),
        *LAYER[1:],
    ),
    "joh.grad": lambda loss: joh.grad(summed(loss), ALL)(*LAYER),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    assert_like_plain(TRANSFORMS[name])


def test_without_jit():
    assert_close(jax.grad(summed(ours), 1)(*LAYER), jax.grad(summed(plain), 1)(*LAYER), atol=1e-5)


def test_a_tied_table_gets_a_dense_gradient_and_an_error_on_request():
    tied = lambda loss: lambda table: loss(table[IDS], table, BIAS).sum()
    assert_like_plain(lambda loss: joh.grad(tied(loss))(TABLE))
    with pytest.raises(ValueError, match=r"made dense by .*test_linear\.py"):
        joh.grad(tied(ours), sparse=True)(TABLE)


@pytest.mark.parametrize(
    "target", [5, np.float32([0, 0, 0, 0, 0, 1, 0]), joh.MultiHot([5, 0], 7, [1.0, 0.0])], ids=type
)
def test_whole_blocks_may_be_ruled_out(target):
    bias = np.where(np.arange(CLASSES) < 4, -np.inf, BIAS).astype(np.float32)
    weights = np.float32([0, 0, 0, 0, 1, 2, 3])

    def use(loss):
        smoothed = functools.partial(loss, HIDDEN[0], TABLE, bias, target, label_smoothing=0.1)
        gradients = with_gradients(functools.partial(loss, target=target), HIDDEN[0], TABLE, bias)
        return smoothed(), (smoothed(class_weights=weights), gradients)

    finite = jax.jit(lambda: use(ours))()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(finite))
    assert_close(finite, jax.jit(lambda: use(plain))(), atol=1e-5)


def test_a_padded_example_has_no_loss_and_no_gradient_whatever_its_vector():
    spoiled = np.where(IDS[:, None] == joh.PAD, np.nan, HIDDEN)
    got = with_gradients(functools.partial(ours, label_smoothing=0.1), spoiled, TABLE, BIAS)
    expected = with_gradients(functools.partial(plain, label_smoothing=0.1), *LAYER)
    assert_close(got, expected, atol=2e-5)


def test_the_mean_of_an_empty_batch_is_zero():
    mean = functools.partial(ours, target=[], reduction="mean")
    assert not any(map(np.any, jax.tree.leaves(with_gradients(mean, HIDDEN[:0], TABLE, BIAS))))


def test_large_logits_lose_no_precision():
    loss = ours(jnp.ones(1), jnp.full((8, 1), 1e30), None, 5)
    assert_close(loss, np.float32(np.log(8)))


def test_bfloat16_is_summed_in_float32():
    narrow = jax.tree.map(jnp.bfloat16, (normal(6, 4), normal(3000, 4), normal(3000)))
    expected = with_gradients(plain, *jax.tree.map(jnp.float32, narrow))
    assert_close(with_gradients(ours, *narrow), jax.tree.map(jnp.bfloat16, expected), 0.01, 0.02)


def test_mixed_dtypes_are_promoted_as_in_the_plain_form():
    with jax.enable_x64():
        layer = np.arange(24).reshape(6, 4) % 3, TABLE, BIAS.astype(np.float64)
        assert_close(ours(*layer), plain(*map(jnp.asarray, layer)), atol=1e-5)
    layer = HIDDEN, jnp.bfloat16(TABLE), BIAS
    assert_close(with_gradients(ours, *layer), with_gradients(plain, *layer), 0.01, 1e-4)


@pytest.mark.parametrize(
    "encode", [lambda ids: ids, lambda ids: joh.MultiHot(ids.repeat(2).reshape(-1, 2), 7)]
)
def test_a_traced_bad_id_spoils_its_own_loss_and_no_gradient(encode):
    ids = np.int32([3, 7, -2, 1, 3, 0])
    losses, gradients = jax.jit(
        lambda ids: with_gradients(functools.partial(ours, target=encode(ids)), *LAYER)
    )(ids)
    assert np.isnan(losses).tolist() == [False, True, True, False, False, False]
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_a_bad_id_raises_or_is_reported():
    message = r"linear_cross_entropy got id 7 at position \[2\]"
    with pytest.raises(ValueError, match=message):
        ours(*LAYER, IDS + 1)
    error, _ = jax.jit(checkify.checkify(ours))(*LAYER, IDS + 1)
    assert re.search(message, report_of(error))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"table": TABLE.T}, ValueError, r"got \(6, 4\) and \(4, 7\).*kernel.T"),
        ({"table": TABLE[:0]}, ValueError, "at least one class"),
        ({"hidden": 1.0}, ValueError, r"got \(\) and \(7, 4\)"),
        ({"hidden": HIDDEN * 1j}, TypeError, "real arrays, got complex64"),
        ({"table": joh.OneHot(IDS, 7)}, TypeError, "first two arguments"),
        ({"target": IDS[:5]}, ValueError, r"ids of shape \(6,\).*of shape \(5,\)"),
        ({"target": joh.OneHot(IDS, 8)}, ValueError, r"\(6, 7\).*OneHot of shape \(6, 8\)"),
        ({"bias": BIAS[:1]}, ValueError, r"bias needs .* 7 classes, got shape \(1,\)"),
        ({"class_weights": [1, 2]}, ValueError, r"7 classes, got shape \(2,\)"),
        ({"reduction": "avg"}, ValueError, "got 'avg'"),
        ({"block_size": 0}, ValueError, "1 or more"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        joh.linear_cross_entropy(**{"hidden": HIDDEN, "table": TABLE, "target": IDS, **arguments})


def mean_of_batch(hidden, table, bias, ids):
    return ours(hidden, table, bias, ids, None, label_smoothing=0.1, reduction="mean")


def mean_of_examples(hidden, table, bias, ids):
    return jax.vmap(lambda vector, id: ours(vector, table, bias, id, None))(hidden, ids).mean()


@pytest.mark.parametrize("loss", [mean_of_batch, mean_of_examples])
def test_neither_the_logits_nor_another_table_are_stored(loss):
    arguments = spec(8192, 1024), spec(250_000, 1024), spec(250_000), spec(8192, dtype=jnp.int32)
    assert temp_bytes(jax.value_and_grad(loss, ALL), *arguments) < 8192 * 250_000 * 4 / 16


def test_a_frozen_table_gets_no_gradient_to_throw_away():
    arguments = spec(512, 256), spec(250_000, 256), spec(250_000), spec(512, dtype=jnp.int32)
    assert temp_bytes(jax.value_and_grad(mean_of_examples), *arguments) < 100 * MB

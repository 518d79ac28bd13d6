"""A class whose bias is `-inf` counts for nothing, whatever its row holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from tests.encoding.forms import CLASSES
from tests.helpers import assert_close
from tests.losses.cases import BIAS, HIDDEN, TABLE, either_mesh

IS_OUT = np.isin(np.arange(CLASSES), [0, 4])
KEPT = np.flatnonzero(~IS_OUT)
OUT_BIAS = np.float32(np.where(IS_OUT, -np.inf, BIAS))
OUT_TABLE = np.float32(np.where(IS_OUT[:, None], np.nan, TABLE))
TARGETS = np.arange(len(HIDDEN)) % len(KEPT)
"""Places among `KEPT`."""


def test_top_k_pads_where_a_bias_leaves_too_few():
    table, bias = np.float32([[4], [3], [2], [1]]), np.float32([-np.inf, 0, -np.inf, 0])
    scores, ids = joh.top_k(np.ones(1), table, 3, bias=bias)
    assert (scores.tolist(), ids.tolist()) == ([3, 1, -np.inf], [1, 3, joh.PAD])


@pytest.mark.parametrize("k", [2, CLASSES])
def test_top_k_takes_a_bias_as_it_takes_exclude(k):
    exclude = joh.MultiHot(np.tile([0, 4], (len(HIDDEN), 1)), CLASSES)

    @jax.jit
    def best(table, **options):
        def total(hidden, table):
            scores, ids = joh.top_k(hidden, table, k, block_size=3, **options)
            return jnp.where(ids == joh.PAD, 0, scores).sum(), (scores, ids)

        return jax.grad(total, (0, 1), has_aux=True)(HIDDEN, table)

    expected = best(TABLE, bias=BIAS, exclude=exclude)
    assert_close(best(OUT_TABLE, bias=OUT_BIAS), expected)
    assert_close(best(OUT_TABLE, bias=BIAS, exclude=exclude), expected)


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_padding_comes_after_a_nan_of_either_sign(nan):
    table = np.float32([[1], [nan], [2]])
    _, by_exclude = joh.top_k(np.ones(1), table, 3, exclude=joh.OneHot(2, 3))
    _, by_bias = joh.top_k(np.ones(1), table, 3, bias=np.float32([0, 0, -np.inf]))
    for ids in by_exclude.tolist(), by_bias.tolist():
        assert (sorted(ids[:2]), ids[2]) == ([0, 1], joh.PAD)


def test_smoothing_gives_a_spare_row_no_share():
    table = np.log(np.float32([[0.5], [0.25], [0.25], [1]]))
    loss = lambda bias: joh.linear_cross_entropy(
        np.ones(1), table, 0, bias=bias, label_smoothing=0.3
    )
    value, gradient = jax.value_and_grad(loss)(np.float32([0, 0, 0, -np.inf]))
    assert_close(
        (value, gradient), (np.float32(1.2 * np.log(2)), np.float32([-0.3, 0.15, 0.15, 0]))
    )


def from_logits(hidden, table, target, bias, **options):
    return joh.cross_entropy(hidden @ jnp.nan_to_num(table).T + bias, target, **options)


def by_blocks(hidden, table, target, bias, **options):
    return joh.linear_cross_entropy(hidden, table, target, bias=bias, block_size=3, **options)


FORMS_OF_TARGET = {
    "ids": lambda ids, count: ids,
    "bags": lambda ids, count: joh.MultiHot(
        np.stack([ids, ids[::-1]], 1), count, [[0.75, 0.25]] * 6
    ),
    "probabilities": lambda ids, count: np.eye(count, dtype=np.float32)[ids],
}


@pytest.mark.parametrize("loss", [from_logits, by_blocks])
@pytest.mark.parametrize("form, is_weighted", [("ids", 0), ("bags", 1), ("probabilities", 1)])
def test_the_loss_is_that_of_the_other_classes(loss, form, is_weighted, branches):
    weights = np.linspace(0.5, 2, CLASSES, dtype=np.float32)

    def derivatives(loss, table, bias, ids, weights):
        target = FORMS_OF_TARGET[form](ids, len(table))
        options = {"label_smoothing": 0.2, "class_weights": weights if is_weighted else None}
        total = lambda hidden, table, bias: loss(hidden, table, target, bias, **options).sum()
        slope = jax.jvp(lambda hidden: total(hidden, table, bias), (HIDDEN,), (HIDDEN,))
        return slope, *jax.grad(total, (0, 1, 2))(HIDDEN, table, bias)

    got = jax.jit(lambda: derivatives(loss, OUT_TABLE, OUT_BIAS, KEPT[TARGETS], weights))()
    slope, of_hidden, *of_classes = jax.jit(
        lambda: derivatives(from_logits, TABLE[KEPT], BIAS[KEPT], TARGETS, weights[KEPT])
    )()
    spread = [jnp.zeros((CLASSES, *each.shape[1:])).at[KEPT].set(each) for each in of_classes]
    assert_close(got, (slope, of_hidden, *spread), 1e-4, 1e-5)


def test_a_negative_that_is_never_drawn_is_left_out():
    log_q, ids = joh.Sampler([0, 1, 1]).log_q, np.arange(3)
    losses = lambda table: joh.sampled_cross_entropy(np.ones((3, 2)), table, ids, ids, log_q=log_q)
    assert_close(losses(np.zeros((3, 2))), np.log(np.float32([1, 2, 2])))
    gradient = joh.grad(lambda table: losses(table).sum())(jnp.zeros((3, 2)))
    assert_close(gradient.todense(), jnp.zeros((3, 2)))


@pytest.mark.parametrize(
    "table, negatives, options",
    [
        (OUT_TABLE, [0, 3, 4, 5], {"bias": OUT_BIAS}),
        (OUT_TABLE, [0, 3, 4, 5], {"bias": BIAS, "log_q": np.where(IS_OUT, -np.inf, 0)}),
        (OUT_TABLE, [0, 3, 0, 5], {"bias": BIAS, "padding": 0}),
        (TABLE, [-100, 3, -100, 5], {"bias": BIAS, "padding": -100}),
    ],
    ids=["bias", "log_q", "padding", "padding of -100"],
)
def test_negatives_that_are_left_out_may_hold_anything(table, negatives, options):
    def both(table, negatives, **options):
        loss = lambda hidden, table: joh.sampled_cross_entropy(
            hidden, table, KEPT[TARGETS], negatives, reduction="sum", **options
        )
        return jax.jit(joh.value_and_grad(loss, (0, 1)))(HIDDEN, table)

    got = both(table, negatives, **options)
    assert_close(joh.todense(got), joh.todense(both(TABLE, [3, 5], bias=BIAS)), atol=1e-5)


@pytest.mark.devices(2)
@either_mesh
@pytest.mark.parametrize("split", ["examples", "classes", "inside shard_map"])
def test_smoothing_on_a_mesh(kind, split):
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    layer = HIDDEN, KEPT[TARGETS], OUT_TABLE[:6], OUT_BIAS[:6]

    def losses(hidden, ids, table, bias):
        options = {"label_smoothing": 0.2, "bias": bias}
        return [loss(hidden, table, ids % 3 + 1, **options) for loss in (from_logits, by_blocks)]

    specs = (jax.P("x"),) * 2 + (jax.P(),) * 2
    if split == "classes":
        specs = specs[::-1]
    on_mesh = losses
    if split == "inside shard_map":
        on_mesh = jax.shard_map(losses, mesh=mesh, in_specs=specs, out_specs=jax.P("x"))
    placed = [
        jax.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(layer, specs, strict=True)
    ]
    assert_close(jax.jit(on_mesh)(*placed), jax.jit(losses)(*layer), atol=1e-5)

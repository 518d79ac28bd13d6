"""Each optimizer and wrapper works under `lazy` or is refused. There is no third outcome."""

import inspect
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from tests.helpers import assert_close
from tests.optimizers.training import (
    assert_untouched,
    lazy_and_dense,
    make_grads,
    make_params,
    stepper,
)

EVERY_ROW = [5, 0, 3, 3, 1, 2, 4, 0]
SOME_ROWS, OTHER_ROWS = [4, 1, 4, joh.PAD, 1, 1, 4, 4], [0, 2, 3, 5]

REFUSED = {
    "adafactor": "whole table",
    "fromage": "whole table",
    "lamb": "whole table",
    "lars": "whole table",
    "lbfgs": "whole table|mixes different rows",
    "noisy_sgd": "size of the whole table",
    "sm3": "whole table",
}
REFUSED_CONTRIB = {
    "dadapt_adamw": "dadapt_adamw.*mixes different rows",
    "dog": "dog.*statistic of the whole table",
    "dowg": "dowg.*statistic of the whole table",
    "galore": "galore.*mixes different rows",
    "momo": "momo.*mixes different rows",
    "momo_adam": "momo_adam.*mixes different rows",
    "muon": "muon.*statistic of the whole table",
    "prodigy": "prodigy.*mixes different rows",
    "sophia": "hutchinson.*size of the whole table",
}


def optimizers(module):
    """All that `module` exports which builds a transformation from a learning rate."""
    members = inspect.getmembers(module, inspect.isfunction)
    names = [name for name, f in members if "learning_rate" in inspect.signature(f).parameters]
    # DP-SGD takes a gradient for each example, and has a test of its own.
    return [name for name in names if "dpsgd" not in name]


def build(module, name):
    factory = getattr(module, name)
    options = {"key": 0} if "key" in inspect.signature(factory).parameters else {}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return factory(learning_rate=0.1, **options)


def check_works(tx, dense=None, **extra):
    grads = [make_grads(EVERY_ROW, seed) for seed in range(3)] + [make_grads(SOME_ROWS)]
    *full, (ours, theirs) = lazy_and_dense(tx, grads, dense, **extra)
    for pair in full:
        assert_close(*pair, rtol=1e-4, atol=1e-5)
    assert_untouched(ours, full[-1][0], OTHER_ROWS)
    touched = lambda params: {name: x[jnp.array([1, 4])] for name, x in params.items()}
    assert_close(touched(ours[0]), touched(theirs[0]), rtol=1e-4, atol=1e-5)


def check_refused(tx, match, **extra):
    params = make_params()
    with pytest.raises(ValueError, match=f"lazy cannot run .*{match}"):
        stepper(joh.lazy(tx), **extra)(make_grads(EVERY_ROW), tx.init(params), params)


@pytest.mark.parametrize("name", optimizers(optax))
def test_optax_optimizer_works_or_is_refused_by_name(name):
    if name not in REFUSED:
        return check_works(build(optax, name))
    value_fn = lambda params: optax.tree.norm(params)
    extra = {"value": 1.0, "grad": make_grads(EVERY_ROW), "value_fn": value_fn}
    check_refused(build(optax, name), f"{name}.*({REFUSED[name]})", **extra)


def test_walk_finds_the_optimizers():
    assert {"adam", "sgd", "yogi", *REFUSED} <= set(optimizers(optax))
    with_other_rates = {"polyak_sgd"}
    aliases = {
        n for n, f in inspect.getmembers(optax, inspect.isfunction) if "alias" in f.__module__
    }
    assert aliases <= set(optimizers(optax)) | with_other_rates


@pytest.mark.parametrize("name", sorted(set(optimizers(optax.contrib)) - {"schedule_free"}))
def test_contributed_optimizer_works_or_is_refused_by_name(name):
    tx = optax.with_extra_args_support(build(optax.contrib, name))
    extra = {"value": 1.0, "obj_fn": lambda params: optax.tree.norm(params)}
    if name in REFUSED_CONTRIB:
        check_refused(tx, REFUSED_CONTRIB[name], **extra)
    else:
        check_works(tx, **extra)


def test_guide_lists_as_refused_exactly_those_that_are():
    guide = (Path(__file__).parents[2] / "docs" / "gradients.md").read_text("utf-8")
    (table,) = (block for block in guide.split("\n\n") if block.startswith("| Refused"))
    listed = set(re.findall(r"`([\w.]+)`", table))
    contributed = lambda names: {f"contrib.{name}" for name in names}
    known = {*optimizers(optax), *contributed(optimizers(optax.contrib))}
    assert listed & known == {*REFUSED, *contributed(REFUSED_CONTRIB)}


def test_gradients_for_each_example_are_refused():
    tx, table = joh.lazy(optax.contrib.dpsgd(0.1, 1.0, 0.1, 0)), jnp.ones((6, 3))
    grads = jax.vmap(joh.grad(lambda W, i: W[i].sum()), (None, 0))(table, jnp.arange(2))
    with pytest.raises(ValueError, match="a batch of gradients"):
        tx.update(grads, tx.init(table), table)


def rows_have_unit_norm():
    def update(grads, state, params=None):
        norm = lambda g: jnp.linalg.norm(g, axis=-1, keepdims=True) if g.ndim > 1 else abs(g)
        return jax.tree.map(lambda g: -g / (norm(g) + 0.1), grads), state

    return optax.GradientTransformation(optax.init_empty_state, update)


def stateless(fun):
    return optax.stateless_with_tree_map(lambda g, p: fun(g))


RATE_OF_ROW = jnp.linspace(0.1, 1, 6)
ADAM = optax.adam(0.1)
ONLY_TABLE = {"table": True, "vector": False, "kernel": False}

WRAPPERS = {
    "schedule": optax.sgd(optax.cosine_decay_schedule(0.1, 5), momentum=0.9, nesterov=True),
    "clip by global norm": optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)),
    "clip by block": optax.chain(optax.clip_by_block_rms(0.1), optax.clip(0.05), optax.sgd(1)),
    "masked decay": optax.chain(optax.add_decayed_weights(0.1, ONLY_TABLE), ADAM),
    "decay masked by rank": optax.adamw(0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    "masked": optax.masked(ADAM, ONLY_TABLE),
    "frozen": optax.selective_transform(ADAM, freeze_mask=ONLY_TABLE),
    "partition": optax.partition(
        {"a": optax.adagrad(0.1), "b": ADAM, "c": optax.lamb(0.1)},
        {"table": "a", "vector": "b", "kernel": "c"},
    ),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(1, 0, 9)),
    "a rate for each row, injected": optax.inject_hyperparams(
        lambda rates: stateless(lambda g: (g.T * rates).T if g.ndim == 1 else g * rates[:, None])
    )(rates=RATE_OF_ROW),
    "apply_if_finite": optax.apply_if_finite(ADAM, 3),
    "named chain": optax.named_chain(("nans", optax.zero_nans()), ("adam", ADAM)),
    "moving average": optax.chain(ADAM, optax.ema(0.5), optax.keep_params_nonnegative()),
    "ours, in a chain": optax.chain(optax.clip_by_global_norm(1.0), joh.rowwise_adagrad(0.1)),
    "ours, injected": optax.inject_hyperparams(joh.ftrl)(learning_rate=0.1, l2=0.1),
    "factored, by statistics of the gradient alone": optax.chain(
        optax.scale_by_factored_rms(min_dim_size_to_factor=2), optax.sgd(0.1)
    ),
    "user: row norms": rows_have_unit_norm(),
    "user: a rate for each row": stateless(
        lambda g: (g.T * RATE_OF_ROW).T if g.ndim == 1 else g * RATE_OF_ROW[:, None]
    ),
    "user: offset statistics": stateless(lambda g: g / jnp.mean(g**2 + 1) / jnp.max(3 - g**2)),
    "user: mixed columns": stateless(lambda g: g @ jnp.tri(3) if g.ndim > 1 else g),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapper_works(name):
    check_works(WRAPPERS[name])


def test_narrow_moments_are_stepped_in_float32_and_rounded_once():
    """By itself, Optax would also decay this moment in bfloat16, by 0.8984 in place of 0.9."""
    narrow = optax.adam(0.1, mu_dtype=jnp.bfloat16)

    def update_in_float32(grads, state, params=None):
        wide = state[0]._replace(mu=optax.tree.cast(state[0].mu, jnp.float32))
        return narrow.update(grads, (wide, *state[1:]), params)

    check_works(narrow, dense=optax.GradientTransformation(narrow.init, update_in_float32))


def test_multi_steps_may_hold_the_dense_leaves():
    labels = {"table": "rows", "vector": "rows", "kernel": "rest"}
    check_works(optax.partition({"rows": ADAM, "rest": optax.MultiSteps(ADAM, 2)}, labels))


def test_lookahead_is_refused():
    tx, params = optax.lookahead(ADAM, 2, 0.5), optax.LookaheadParams.init_synced(make_params())
    with pytest.raises(ValueError, match=r"lazy cannot run \w*lookahead"):
        joh.lazy(tx).update(make_grads(EVERY_ROW), tx.init(params), params)


def test_extra_arguments_reach_the_optimizer():
    check_works(optax.polyak_sgd(), value=jnp.float32(2.0))
    check_works(optax.chain(ADAM, optax.contrib.reduce_on_plateau(patience=1)), value=1.0)


@pytest.mark.parametrize(
    "tx, match",
    [
        (optax.MultiSteps(ADAM, 2), "MultiSteps.*jaxonehot.accumulate"),
        (optax.apply_if_finite(optax.MultiSteps(ADAM, 2), 1), "MultiSteps"),
        (optax.chain(optax.apply_every(2), ADAM), "apply_every"),
        (optax.chain(ADAM, optax.clip_by_global_norm(1.0)), "clip_by_global_norm.*first"),
        (optax.chain(optax.clip(1.0), joh.accumulate(ADAM, 2)), "accumulate.*outside any other"),
        (
            optax.stateless(lambda g, p: {**g, "kernel": g["kernel"] + g["table"]}),
            "those of .*kernel",
        ),
        (optax.flatten(ADAM), "flatten"),
        (optax.chain(optax.sgd(1), optax.scale_by_backtracking_linesearch(3)), "linesearch"),
        (stateless(lambda g: jnp.cumsum(g, 0)), "mixes different rows .`cumsum`"),
        (stateless(lambda g: g[::-1]), "mixes different rows"),
        (stateless(lambda g: jnp.sort(g, 0)), "mixes different rows"),
        (optax.stateless(lambda g, p: {**g, "vector": g["table"][:, 0]}), "another table"),
    ],
)
def test_what_needs_other_rows_or_later_steps_is_refused(tx, match):
    value_fn = lambda params: optax.tree.norm(params)
    check_refused(tx, match, value=1.0, grad=make_grads(EVERY_ROW), value_fn=value_fn)


@pytest.mark.parametrize(
    "name", [*optimizers(optax), *sorted(set(WRAPPERS) - {"ours, injected"}), "MultiSteps"]
)
def test_bare_optimizer_raises_and_points_to_lazy(name):
    known = {**WRAPPERS, "MultiSteps": optax.MultiSteps(joh.lazy(ADAM), 2)}
    tx, params = known.get(name) or build(optax, name), make_params()
    step = lambda grads: stepper(tx)(grads, tx.init(params), params)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=r"jaxonehot\.lazy"):
        jax.eval_shape(step, make_grads(SOME_ROWS))


PASS_GRADIENTS_ON = {
    "identity": optax.identity(),
    "injected": WRAPPERS["ours, injected"],
    "chain": optax.chain(joh.lazy(optax.clip(0.5)), joh.lazy(optax.adagrad(0.1))),
    "named chain": optax.named_chain(("rows", joh.rowwise_adagrad(0.1))),
    "extra arguments": optax.with_extra_args_support(joh.ftrl(0.1)),
}


@pytest.mark.parametrize("name", PASS_GRADIENTS_ON)
def test_bare_wrapper_that_only_passes_gradients_on_is_right(name):
    tx, params = PASS_GRADIENTS_ON[name], make_params()
    step = jax.jit(lambda grads: stepper(tx)(grads, tx.init(params), params))
    grads = make_grads(EVERY_ROW)
    assert_close(step(grads), step(joh.todense(grads)))

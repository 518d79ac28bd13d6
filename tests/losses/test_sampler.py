"""`Sampler` against exact probabilities.

`sampler_format_1` holds `saved()` as a pickle and as an Orbax checkpoint. They must open for ever:
never write them again.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec

FORMAT_1 = Path(__file__).parent / "sampler_format_1"
KEY = jax.random.key(0)


def saved():
    return joh.Sampler(np.arange(70) % 7, power=0.75)


def assert_drawn_in_proportion(ids, weights):
    seen = np.bincount(ids, minlength=len(weights))
    assert not seen[weights == 0].any()
    expected = len(ids) * weights / weights.sum()
    assert stats.chisquare(seen[weights > 0], expected[weights > 0]).pvalue > 1e-3


@pytest.mark.parametrize(("classes", "power"), [(3, 1), (32, 0), (33, 0.75), (1100, 0.5)])
def test_draws_and_log_q_follow_the_counts(rng, classes, power):
    counts = rng.integers(1, 20, classes)
    counts[1::4] = counts[64:128] = 0
    weights = counts.astype(float) ** power
    sampler = joh.Sampler(counts, power)
    assert_close(np.exp(sampler.log_q), np.float32(weights / weights.sum()), atol=0)
    assert_drawn_in_proportion(sampler.sample(KEY, 50_000), weights)


def test_rare_classes_among_millions_get_their_share():
    """Each has a sixth of the spacing of a cumulative sum in float32."""
    counts = np.ones(2_000_000)
    counts[0] = 2e8
    sampler = joh.Sampler(counts)
    ids = np.asarray(sampler.sample(KEY, 400_000))
    rare = ids[ids > 0]
    assert stats.binomtest(len(rare), len(ids), 2 / 202).pvalue > 1e-3
    assert_drawn_in_proportion(rare % 32, np.ones(32))
    assert_drawn_in_proportion(rare // 100_000, np.ones(20))

    # A class's exact chance is the product of its shares of the nodes above it.
    shares = np.diff(np.asarray(sampler._bounds, np.int64), prepend=0) / 2**31
    chances = np.ones(1)
    for level in np.split(shares, np.cumsum([1, 2, 62, 1954])):
        chances = (chances[: len(level), None] * level).ravel()
    # The siblings of class 0 are rounded to whole units, of which each has 10.7.
    np.testing.assert_allclose(chances[:32], counts[:32] / counts.sum(), rtol=0.03)
    np.testing.assert_allclose(chances[32:], 1 / counts.sum(), rtol=2e-3)


def test_counts_of_any_size_and_container():
    expected = np.log(np.float32([0.25, 0.75]))
    for counts in ([2**40, 3 * 2**40], (1e-300, 3e-300), jnp.bfloat16([1, 3]), np.uint8([50, 150])):
        assert_close(joh.Sampler(counts).log_q, expected)
    assert joh.Sampler([1e300, 1e300], power=3).log_q[0] == pytest.approx(np.log(0.5))
    assert joh.Sampler([5]).sample(KEY, 3).tolist() == [0, 0, 0]
    assert saved().sample(KEY, 0).shape == (0,)


def test_transforms():
    counts = np.float32([[1, 0, 3], [0, 2, 0]])
    keys = jax.random.split(KEY)
    draw = lambda sampler, key: sampler.sample(key, 20)
    expected = np.stack(
        [draw(joh.Sampler(row, 0.5), key) for row, key in zip(counts, keys, strict=True)]
    )
    stack = jax.jit(jax.vmap(joh.Sampler, (0, None)))(counts, 0.5)
    assert_close(jax.jit(jax.vmap(draw))(stack, keys), expected)
    assert_close(jax.vmap(draw, (None, 0))(joh.Sampler(counts[0], 0.5), keys)[0], expected[0])
    assert repr(jax.tree.map(lambda _: None, stack)) == "Sampler(log_q=None)"
    with pytest.raises(ValueError, match=r"shape \(2, 3\).*vmap"):
        draw(stack, KEY)


def test_64_bit_mode_changes_nothing():
    with jax.enable_x64():
        sampler = saved()
        ids = sampler.sample(KEY, 9)
    assert (sampler.log_q.dtype, ids.dtype) == (np.float32, np.int32)
    assert ids.tolist() == saved().sample(KEY, 9).tolist()


@pytest.mark.parametrize(
    ("counts", "power", "message"),
    [
        ([1, -2], 2, "-2.0 at position 1"),
        ([1, np.nan], 0, "nan at position 1"),
        ([np.inf, 1], 1, "inf at position 0"),
        ([1, 0], -1, "0.0 at position 1, with power=-1"),
        ([1, 2], np.nan, "power=nan"),
        ([0, 0], 1, "all 2 counts are 0"),
    ],
)
def test_unusable_counts_raise_or_give_bad_ids(counts, power, message):
    with pytest.raises(ValueError, match=message):
        joh.Sampler(counts, power)
    sampler = jax.jit(joh.Sampler)(np.float32(counts), np.float32(power))
    assert np.isnan(sampler.log_q).all() and (sampler.sample(KEY, 5) < joh.PAD).all()


def test_bad_arguments_name_the_cause():
    for counts in (5, [], [[1, 2]]):
        with pytest.raises(ValueError, match="a vector with a count for each class"):
            joh.Sampler(counts)
    with pytest.raises(TypeError, match="real numbers"):
        joh.Sampler(["a", "b"])
    with pytest.raises(TypeError, match="n must be a Python integer"):
        jax.jit(saved().sample)(KEY, 3)


def test_a_draw_costs_its_samples():
    sampler = jax.eval_shape(joh.Sampler, spec(100_000_000))
    compiled = jax.jit(lambda sampler: sampler.sample(KEY, 1024)).lower(sampler).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < MB
    assert compiled.cost_analysis()["flops"] < 10_000_000


def test_a_pickle_opens():
    loaded = pickle.loads((FORMAT_1 / "sampler.pickle").read_bytes())
    assert_close(loaded, saved())
    assert_drawn_in_proportion(loaded.sample(KEY, 20_000), (np.arange(70) % 7) ** 0.75)


def test_a_checkpoint_opens():
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        loaded = checkpointer.restore(FORMAT_1 / "orbax", {"sampler": joh.Sampler(np.ones(70))})
    assert_close(loaded["sampler"], saved())

"""Only a result is rounded, and integers do not wrap without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxonehot as joh
from jaxonehot import ComponentArray

KEYS = pytest.mark.parametrize(
    "key", [lambda p: "a", lambda p: 0, lambda p: p.mask("a")], ids=["name", "position", "mask"]
)


@KEYS
@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("factor", [np.float32(2**20), np.int32(2**20)])
def test_a_wide_operand_is_not_narrowed_before_it_is_used(key, run, factor):
    p = ComponentArray(a=np.float16(2**-10), b=np.float16(3))
    result = run(lambda p, x: p.at[key(p)].multiply(x))(p, factor)
    assert (result.dtype, result.data.tolist()) == (jnp.float16, [2**10, 3])


@KEYS
def test_small_integers_do_not_wrap(key):
    p = ComponentArray(a=np.int8(100), b=np.int8(100))
    assert jax.jit(lambda x: p.at[key(p)].min(x))(np.int32(300)).a == 100
    assert p.at[key(p)].subtract(np.int32(200)).a == -100
    with pytest.raises(ValueError, match="holds 200, which does not fit in int8"):
        p.at[key(p)].add(np.int8(100))
    with pytest.raises(ValueError, match="holds 300, which does not fit in int8"):
        jax.jit(lambda p: p.at[key(p)].set(np.int32(300)))(p)


def test_sums_of_small_integers_and_flags_are_counted_in_full():
    p = ComponentArray(a=np.ones(300, np.int8))
    assert p.sum() == jnp.sum(p) == p.mask("a").sum() == jax.device_get(p).sum() == 300


def test_large_host_integers_are_never_wrapped():
    p = ComponentArray(a=1, b=2)
    large = np.array([2**32 + 5, 0])
    for write in (p.with_data, p.at[:].set, p.at[:].add, lambda x: p.with_data(pd.Series(x))):
        with pytest.raises(ValueError, match="holds 4294967301, which does not fit in int32"):
            write(large)
    assert p.astype(float).at[:].set(large).a == np.float32(2**32)


def test_an_empty_update_fits_any_dtype():
    p = ComponentArray(a=[1, 2])
    assert p.at[p > 5].set([]).at[[]].add([]).data.tolist() == [1, 2]


@pytest.mark.parametrize(
    "numbers",
    [
        lambda: [jnp.float16(1), 1e5],
        lambda: [jnp.float16(1), jnp.int32(70_000)],
        lambda: [jnp.int8(1), 300],
        lambda: [jnp.int32(1), jnp.uint32(2**31)],
    ],
)
@pytest.mark.parametrize("join", [joh.gather, lambda numbers: ComponentArray(a=numbers)])
def test_numbers_that_are_joined_never_overflow_their_common_dtype(numbers, join):
    with pytest.raises(ValueError, match="which does not fit in"):
        join(numbers())
    assert join([jnp.float16(1), 0, jnp.inf]).dtype == jnp.float16


@pytest.mark.devices(2)
def test_large_host_integers_come_back_from_devices_whole():
    ids = np.array([2**40 + 1, 3])
    pieces = joh.scatter(ids, jax.devices()[:2])
    assert joh.gather(pieces).tolist() == joh.gather(list(ids)).tolist() == ids.tolist()
    with pytest.raises(ValueError, match="The table holds 1099511627777"):
        joh.shard_rows(ids, jax.make_mesh((2,), ("x",)), "x")


def test_a_sharded_product_rounds_only_its_sum():
    p = ComponentArray(a=np.float16([300, 300, 1, 1]))
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    left, right = jax.device_put([p, p * np.float16([1, -1, 1, 1])], sharding)
    assert ((left @ right).dtype, left @ right) == (jnp.float16, 2)

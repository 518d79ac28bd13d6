"""What a mask reads, it can write back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonehot import ComponentArray
from tests.helpers import assert_close

MASKS = {
    "named": (lambda p: p.mask("layer"), [1, 2, 3, 4, 5, 6]),
    "inverted": (lambda p: ~p.mask("layer"), [0, 7]),
    "combined": (lambda p: p.mask("layer") & ~p.mask("*.weight") | p.mask("rate"), [0, 5, 6]),
    "compared": (lambda p: True ^ (p.mask("layer") == p.mask("*.bias")), [1, 2, 3, 4]),
    "with an array": (lambda p: (np.arange(8) > 4) & p.mask("layer"), [5, 6]),
    "edited": (lambda p: p.mask("layer").at["layer.weight"].set(False), [5, 6]),
    "of one": (lambda p: p.mask("decay"), [7]),
    "of none": (lambda p: p.mask(), []),
    "of all": (lambda p: ~p.mask(), list(range(8))),
}


def in_shard_map(f):
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))


@pytest.mark.parametrize("run", [lambda f: f, jax.jit, in_shard_map], ids=["eager", "jit", "map"])
@pytest.mark.parametrize("name", MASKS)
def test_what_a_mask_reads_it_writes_back(p, run, name):
    make, chosen = MASKS[name]
    expected = p * np.where(np.isin(np.arange(8), chosen), 2, 1)
    doubled = lambda q: q.at[make(q)].set(2 * q[make(q)])
    assert_close(run(doubled)(p), expected)


def test_a_mask_from_outside_can_be_inverted_or_cut_under_jit(p):
    large = p > 6

    @jax.jit
    def write(q):
        part = (~large).layer
        names = ["decay", "layer.bias"]
        return q.at[~large].add(q[~large]), q.layer[part], q[names][(~large)[names]]

    added, of_group, of_subset = write(p)
    assert added.data.tolist() == [2, 4, 6, 8, 10, 12, 7, 8]
    assert (of_group.tolist(), of_subset.tolist()) == ([2, 3, 4, 5, 6], [6])


def test_a_write_through_a_mask_is_mapped_and_differentiated(p):
    squared = lambda q: q.at[~q.mask("layer")].multiply(q[~q.mask("layer")])
    batch = jnp.arange(1.0, 3.0)[:, None] * p
    assert_close(jax.jit(jax.vmap(squared))(batch), squared(batch))
    assert squared(batch).decay.tolist() == [64, 256]
    assert jax.jit(jax.grad(lambda q: squared(q).sum()))(p).data.tolist() == [2, *[1] * 6, 16]


def test_a_mask_with_batch_axes_writes_back_in_the_order_it_reads():
    batch = ComponentArray(a=0.0, b=0.0).with_data([[1.0, 5.0], [6.0, 7.0]])
    mask = batch > 2
    assert batch.at[mask].set(-batch[mask]).data.tolist() == [[1, -5], [-6, -7]]
    mask = (batch > 2) & (batch < 7)
    with pytest.warns(UserWarning, match="one for each name") as caught:
        assert batch.at[mask].set(np.array([-1, -2])).data.tolist() == [[1, -2], [-1, 7]]
    assert caught[0].filename == __file__
    assert batch.at[mask.data].set(-batch[mask]).data.tolist() == [[1, -5], [-6, 7]]
    assert batch.at[mask].set(-batch[0]).data.tolist() == [[1, -5], [-1, 7]]


def test_a_value_that_fits_neither_way_is_refused(p):
    with pytest.raises(ValueError, match=r"picks 6 of 8 elements, and a value of shape \(5,\)"):
        p.at[p.mask("layer")].set(jnp.ones(5))
    with pytest.raises(TypeError, match="This mask is traced"):
        jax.jit(lambda p: p.at[p > 2].set(jnp.ones(6)))(p)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec

TABLE = np.arange(24, dtype=np.float32).reshape(8, 3) / 8


def block_shapes(array):
    return {shard.data.shape for shard in array.addressable_shards}


@pytest.mark.parametrize("place", ["host", "device", "mesh", "jit"])
@pytest.mark.parametrize(("rows", "padded"), [(8, 8), (6, 8), (2, 4)])
def test_each_device_holds_one_block(make_mesh, place, rows, padded):
    mesh, table = make_mesh(4), TABLE[:rows]
    shard = lambda table: joh.shard_rows(table, mesh, "x", pad=rows < padded)
    given = jnp.asarray(table) if place == "device" else table
    given = joh.shard_rows(table, make_mesh(2), "x") if place == "mesh" else given
    result = (jax.jit(shard) if place == "jit" else shard)(given)
    assert isinstance(result, jax.Array) and block_shapes(result) == {(padded // 4, 3)}
    np.testing.assert_array_equal(result, np.pad(table, [(0, padded - rows), (0, 0)]))


def test_one_axis_of_a_mesh_or_several(make_mesh):
    shapes = [
        block_shapes(joh.shard_rows(TABLE, make_mesh(2, 4), a)) for a in ("x", "y", ("x", "y"))
    ]
    assert shapes == [{(4, 3)}, {(2, 3)}, {(1, 3)}]


def test_a_table_created_under_jit_is_never_whole(make_mesh):
    mesh = make_mesh(8)
    create = lambda key: joh.shard_rows(jax.random.normal(key, (8_000_000, 8)), mesh, "x")
    whole = jax.jit(lambda key: jax.random.normal(key, (8_000_000, 8)))
    split, alone = (
        f.lower(jax.random.key(0)).compile().memory_analysis() for f in (jax.jit(create), whole)
    )
    assert split.output_size_in_bytes == 32 * MB
    assert split.temp_size_in_bytes <= alone.temp_size_in_bytes / 8 + MB


@pytest.mark.parametrize("init", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "tx",
    [
        joh.rowwise_adagrad(),
        joh.ftrl(),
        joh.lazy(optax.adam(0.1)),
        joh.accumulate(optax.adam(1), 2),
    ],
    ids=["rowwise_adagrad", "ftrl", "adam", "accumulate"],
)
def test_optimizer_state_is_split_like_its_table(make_mesh, tx, init):
    state = init(tx.init)({"table": joh.shard_rows(TABLE, make_mesh(4), "x")})
    for_rows = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim]
    assert for_rows and all(block_shapes(x) == {(2, *x.shape[1:])} for x in for_rows)


def test_lookups_and_pooling_give_the_rows(make_mesh):
    mesh, ids = make_mesh(4), np.array([[7, 0], [joh.PAD, 3], [3, 3], [joh.PAD, joh.PAD]])

    def lookups(table, ids):
        bags, ragged = joh.MultiHot(ids, 8), joh.MultiHot.from_rows([[1, 6], [], [7]], 8)
        pooled = [joh.pool(x, table, mode) for x in (bags, ragged) for mode in ("mean", "max")]
        return joh.OneHot(ids, 8) @ table, bags @ table, pooled

    table, split_ids = joh.shard_rows(TABLE, mesh, "x"), joh.shard_rows(ids, mesh, "x")
    assert_close(jax.jit(lookups)(table, split_ids), jax.jit(lookups)(TABLE, ids))
    assert_close(joh.OneHot(split_ids, 8) @ table, np.where(ids[..., None] < 0, 0, TABLE[ids]))


def test_a_bad_traced_id_gives_nan_on_a_sharded_table(make_mesh):
    table = joh.shard_rows(TABLE, make_mesh(4), "x")
    rows = jax.jit(lambda table, ids: joh.OneHot(ids, 8) @ table)(table, np.array([8, 7, -2]))
    assert np.isnan(rows).all(1).tolist() == [True, False, True]


def test_a_step_without_jit_keeps_the_table_split(make_mesh):
    table, tx = joh.shard_rows(TABLE, make_mesh(4), "x"), joh.lazy(optax.sgd(1.0))
    grads = joh.grad(lambda table: (joh.OneHot([7, 0, 7], 8) @ table).sum())(table)
    updates, _ = tx.update(grads, tx.init(table), table)
    for new in (optax.apply_updates(table, updates), tx.step(grads, tx.init(table), table)[0]):
        assert block_shapes(new) == {(2, 3)}
        assert (TABLE - np.asarray(new))[:, 0].tolist() == [1, 0, 0, 0, 0, 0, 0, 2]


def test_a_checkpoint_restores_on_another_number_of_devices(make_mesh, tmp_path):
    tx, table = joh.rowwise_adagrad(0.5), joh.shard_rows(TABLE, make_mesh(8), "x")
    grads = joh.RowSparse([6, 1], np.ones((2, 3), np.float32), (8, 3))
    saved = jax.jit(tx.step)(grads, tx.init(table), table)
    target = joh.shard_rows(spec(8, 3), make_mesh(2), "x")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        compiled_init = jax.jit(tx.init).lower(target).compile()
        restored = checkpointer.restore(tmp_path / "step", (target, compiled_init.out_info))
    assert_close(restored, saved, rtol=0, atol=0)
    assert block_shapes(restored[0]) == {(4, 3)}
    assert block_shapes(restored[1].sum_of_squares) == {(4,)}
    step = jax.jit(lambda table, state: tx.step(grads, state, table))
    assert_close(step(*restored), step(*saved))


def test_more_rows_than_32_bit_offsets_reach_are_refused(make_mesh):
    mesh, rows = make_mesh(8), 2**32
    table = jax.ShapeDtypeStruct((rows,), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("x")))
    refusal = lambda: pytest.raises(ValueError, match=r"4,294,967,296 rows.*several tables")
    with refusal():
        joh.shard_rows(spec(rows), mesh, "x")
    with jax.enable_x64():
        with refusal():
            jax.jit(lambda table: joh.OneHot([rows - 1], rows) @ table).lower(table)
        grads, tx = (
            joh.RowSparse([rows - 1], jnp.ones(1, "float32"), (rows,)),
            joh.lazy(optax.sgd(1)),
        )
        with refusal():
            jax.jit(lambda table: tx.step(grads, tx.init(table), table)).lower(table)


def test_bad_input_is_named(make_mesh):
    mesh = make_mesh(4)
    with pytest.raises(
        ValueError, match=r"7 rows do not divide between 4 devices.*pad=True.*8 rows"
    ):
        joh.shard_rows(TABLE[:7], mesh, "x")
    for name in ("model", None, (), ("x", "x")):
        with pytest.raises(ValueError, match=r"axis_name=.*the axes \('x',\)"):
            joh.shard_rows(TABLE, mesh, name)
    with pytest.raises(TypeError, match="needs a mesh"):
        joh.shard_rows(TABLE, jax.devices(), "x")
    with pytest.raises(TypeError, match="one array, got a dict"):
        joh.shard_rows({"table": TABLE}, mesh, "x")
    with pytest.raises(ValueError, match="got a scalar"):
        joh.shard_rows(jnp.float32(1), mesh, "x")
    inside = lambda table: joh.shard_rows(table, mesh, "x")
    with pytest.raises(ValueError, match=r"inside a shard_map.*in_specs"):
        jax.jit(jax.shard_map(inside, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("x")))(TABLE)

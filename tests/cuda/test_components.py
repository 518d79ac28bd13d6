import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxonehot as joh
from jaxonehot._components import concatenate_components

COUNT, SIZE = 40, 4096
NAMES = [f"c{i}" for i in range(COUNT)]
VECTOR_BYTES = 4 * COUNT * SIZE


@pytest.fixture(scope="module")
def p():
    return joh.ComponentArray({name: np.zeros((64, SIZE // 64)) for name in NAMES})


def scale_and_map(p):
    return (p * 0 + jnp.float32(2) * p).map(jnp.tanh)


def test_scaling_and_mapping_are_one_kernel(h100, p):
    compiled = h100.compile(scale_and_map, p)
    assert (compiled.temp_bytes, compiled.loops, compiled.text.count(" fusion(")) == (0, 0, 1)
    assert jax.eval_shape(scale_and_map, p).keys() == NAMES


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_arithmetic_on_a_sharded_vector_gathers_nothing(h100, p, axis_type):
    sharding = jax.NamedSharding(h100.mesh(8, axis_type), jax.P("x"))
    sharded = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), p)
    compiled = h100.compile(lambda p: scale_and_map(p) / (p @ p), sharded)
    assert "all-gather" not in compiled.text
    assert compiled.memory.output_size_in_bytes == VECTOR_BYTES // 8


def test_an_adam_step_by_name_needs_about_one_vector(h100, p):
    tx = optax.adam(1e-3)

    def step(p, state):
        grads = jax.grad(lambda p: sum(jnp.sum(jnp.tanh(p[name])) for name in NAMES))(p)
        updates, state = tx.update(grads, state, p)
        return optax.apply_updates(p, updates.at[p.mask("c1*")].set(0)), state

    compiled = h100.compile(step, p, tx.init(p), donate_argnums=(0, 1))
    assert compiled.temp_bytes <= 2 * VECTOR_BYTES and compiled.loops == 0


def test_building_writing_and_joining_have_no_loops(h100, p):
    def rearrange(p):
        rebuilt = joh.ComponentArray.from_tree(p.to_tree()).at[["c3", "c1"]].add(1)
        reordered = p.with_data(rebuilt[NAMES[::-1]]).at["c2"].set(0)
        return concatenate_components([reordered, joh.ComponentArray(total=jnp.sum(p))])

    assert h100.compile(rearrange, p).loops == 0


def test_masks_labels_and_nested_subsets_have_no_loops(h100, p):
    def rearrange(p):
        others = ~p.mask("net.c1*")
        subset = p[["net.c3", "net.c1", "net.c2[0,1]"]]
        return p.at[others].set(subset.net.c1.sum() * p[others])

    assert h100.compile(rearrange, joh.ComponentArray(net=p)).loops == 0


@pytest.mark.parametrize("derivative", [joh.jacobian, joh.hessian])
def test_named_derivatives_compile(h100, derivative):
    p = joh.ComponentArray(w=np.ones((4, 4)), x=np.ones(4))
    block = lambda p: derivative(lambda p: jnp.sum(jnp.tanh(p.w * p.x)))(p)[:, "w"]
    assert h100.compile(block, p).loops == 0


def test_standard_errors_of_a_large_likelihood_fit_in_a_gigabyte(h100):
    def errors(p, ids):
        x = joh.MultiHot(ids, p.size)
        hessian = joh.hessian(lambda p: jnp.exp(x @ p.data).sum())(p)
        return hessian.with_data(x.T @ x).block("b").diagonal(), hessian.diagonal()

    ids = jax.ShapeDtypeStruct((1_000_000, 3), jnp.int32)
    p = joh.ComponentArray(a=0.0, b=np.zeros(1999))
    assert h100.compile(errors, p, ids).temp_bytes < 10**9


def test_summaries_have_no_loops(h100, p):
    assert h100.compile(lambda trace: (trace.mean(0), trace.std(0)), p[None]).loops == 0


def test_inverses_and_solutions_compile(h100):
    p = joh.ComponentArray(a=0.0, b=np.zeros(7))
    compiled = h100.compile(
        lambda m, p: (m.inv(), m.solve(p)), joh.ComponentMatrix(np.eye(8), p), p
    )
    assert "getrf" in compiled.text

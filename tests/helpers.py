"""Checks that many test files share."""

import jax
import jax.numpy as jnp
import numpy as np

MB = 1_000_000


def spec(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def temp_bytes(fun, *args, **jit_options):
    """The temporaries of `fun` once compiled: its cost, without a clock."""
    compiled = jax.jit(fun, **jit_options).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    """Equal structure, shapes and dtypes, and close values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = jnp.asarray(a), jnp.asarray(e)
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        wide = np.complex128 if jnp.iscomplexobj(a) else np.float64
        np.testing.assert_allclose(np.asarray(a, wide), np.asarray(e, wide), rtol, atol)

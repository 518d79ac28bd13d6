"""The rewrite of a program that `jax.grad` made, where sums of rows meet functions of a table."""

import jax
import jax.numpy as jnp
import pytest

import jaxonehot as joh
from tests.helpers import assert_close, operations_as_large_as, spec
from tests.sparsify.forms import SPARSE, loss_of
from tests.sparsify.layouts import LAYOUTS, TABLE, shape_with
from tests.sparsify.test_forms import IDS

FORMS = {name: (TABLE, form) for name, form in SPARSE.items()}
FORMS |= {name: (shape, form) for name, (shape, _, form) in LAYOUTS.items()}

# JAX's backward program of these needs an array as tall as the table.
TALL_INSIDE = [
    *("sorted rows", "mapped over rows", "columns, BCOO", "one-hot, BCOO", "one-hot, BCSR"),
    *("one-hot, eye", "one-hot, recurrent", "one-hot, summed"),
    *("softplus, inside scan", "reshaped, tanh, in scan"),
]
BUILDING_THE_RESULT = {
    *("broadcast_in_dim", "scatter-add", "dynamic_update_slice"),
    *("pad", "add", "transpose"),
}


@pytest.mark.parametrize("names", [list(FORMS)[start::24] for start in range(24)], ids=range(24))
def test_gradient_is_unchanged(names, rng):
    shapes = [shape_with(FORMS[name][0], 12) for name in names]
    tables = [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]

    def gradients(tables, ids):
        pairs = zip(names, tables, strict=True)
        return {name: jax.value_and_grad(loss_of(FORMS[name][1]))(W, ids) for name, W in pairs}

    ours, expected = jax.jit(lambda *xs: (joh.sparsify(gradients)(*xs), gradients(*xs)))(
        tables, IDS
    )
    for name in names:
        assert_close(ours[name], expected[name], rtol=1e-4, atol=2e-3 if name == "cast" else 2e-5)


@pytest.mark.parametrize("name", [name for name in FORMS if name not in TALL_INSIDE])
def test_nothing_but_the_result_is_as_tall_as_the_table(name):
    shape, form = FORMS[name]
    gradient = joh.sparsify(jax.grad(loss_of(form)))
    tall = operations_as_large_as(400_000, gradient, spec(*shape_with(shape, 10**6)), IDS)
    assert set(tall) <= BUILDING_THE_RESULT


def test_factor_without_the_rows_gets_its_gradient_from_the_rows_alone():
    loss = lambda A, B, ids: jnp.sin(jax.nn.softplus(A @ B)[ids]).sum()
    gradients = joh.sparsify(jax.grad(loss, (0, 1)))
    tall = operations_as_large_as(10**6, gradients, spec(10**6, 2), spec(2, 4), IDS)
    assert set(tall) <= BUILDING_THE_RESULT

"""Every encoding is a linear map that JAX can transpose, so iterative solvers take it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse import linalg

import jaxonehot as joh
from tests.encoding.forms import CLASSES, normal
from tests.helpers import assert_close

TABLE = normal(CLASSES, 2)
Y = normal(6, 2)


def test_transpose_of_a_lookup_adds_up_each_class():
    x = joh.OneHot([0, 1, 2, 1], 3)
    (sums,) = jax.linear_transpose(lambda b: x @ b, jnp.zeros(3))(jnp.float32([1, 2, 3, 4]))
    assert sums.tolist() == [1, 6, 3]


def test_each_product_transposes_once_and_twice(form):
    def transposes(x):
        cases = [
            (lambda table: x @ table, TABLE, Y),
            (lambda y: x.T @ y, Y, TABLE),
            (lambda weight: weight @ x.T, TABLE.T, Y.T),
        ]
        results = []
        for fun, argument, cotangent in cases:
            transposed = jax.linear_transpose(fun, argument)
            results += [
                transposed(cotangent),
                jax.linear_transpose(transposed, cotangent)((argument,)),
            ]
        return results

    x, dense = form
    assert_close(jax.jit(transposes)(x), transposes(jnp.asarray(dense)), atol=1e-5)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn"])
def test_pool_transposes_to_its_gradient(layout, mode):
    pooled = lambda table: joh.pool(layout[0], table, mode)
    both = jax.jit(lambda: (jax.linear_transpose(pooled, TABLE)(Y), jax.vjp(pooled, TABLE)[1](Y)))
    assert_close(*both())


@pytest.mark.parametrize("build", [joh.MultiHot, joh.MultiHot.from_rows])
def test_products_are_linear_in_the_values_too(build):
    ids = np.array([[0, 2], [2, 2], [1, 6], [3, 0], [5, 5], [4, 1]])
    x = build(ids, CLASSES, np.ones(ids.shape, np.float32))
    expected = (TABLE[ids] * Y[:, None]).sum(-1).reshape(x.values.shape)
    forward = jax.linear_transpose(lambda values: x.with_values(values) @ TABLE, x.values)
    backward = jax.linear_transpose(lambda values: x.with_values(values).T @ Y, x.values)
    assert_close(jax.jit(lambda: (*forward(Y), *backward(TABLE)))(), (expected, expected))


def ridge(x):
    return lambda b: x.T @ (x @ b) + 3 * b


def ridge_solution(dense):
    return np.linalg.solve(dense.T @ dense + 3 * np.eye(CLASSES, dtype=np.float32), TABLE[:, 0])


@pytest.mark.parametrize("solve", [linalg.gmres, linalg.bicgstab])
def test_jax_solvers_and_their_gradients(layout, solve):
    x, dense = layout
    solution = lambda b: solve(ridge(x), b, tol=1e-7)[0]
    # The matrix is symmetric, so the gradient solves the same system.
    both = jax.jit(lambda b: (solution(b), jax.grad(lambda c: solution(c) @ b)(b)))
    assert_close(both(TABLE[:, 0]), (ridge_solution(dense),) * 2, atol=1e-4)


@pytest.mark.needs("lineax")
def test_lineax_takes_both_directions(layout):
    import lineax

    x, dense = layout
    forward = lineax.FunctionLinearOperator(lambda b: x @ b, TABLE[:, 0])
    backward = lineax.FunctionLinearOperator(lambda y: x.T @ y, Y[:, 0])
    assert_close((forward.T.as_matrix(), backward.T.as_matrix()), (dense.T, dense))
    system = lineax.FunctionLinearOperator(ridge(x), TABLE[:, 0])
    solution = lineax.linear_solve(system, TABLE[:, 0], lineax.GMRES(1e-5, 1e-5))
    assert_close(solution.value, ridge_solution(dense), atol=1e-4)

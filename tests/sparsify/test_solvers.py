"""A lookup inside a solver, a custom rule or an unknown primitive is sparse, or is reported."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.scipy.sparse import linalg

import jaxonehot as joh
from tests.helpers import assert_close, spec

RATES = np.linspace(0.5, 2, 11, dtype=np.float32)
IDS = np.int32([3, 0, 3])
ONES = np.ones(3, np.float32)


def diffrax_solve(field, adjoint="RecursiveCheckpointAdjoint"):
    diffrax = pytest.importorskip("diffrax")
    term = diffrax.ODETerm(lambda t, y, args: field(y))
    options = {"adjoint": getattr(diffrax, adjoint)(), "max_steps": 8}
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.25, jnp.ones(3), **options).ys


def lineax_solve(matvec):
    lineax = pytest.importorskip("lineax")
    operator = lineax.FunctionLinearOperator(matvec, spec(3))
    return lineax.linear_solve(operator, jnp.ones(3), lineax.GMRES(1e-6, 1e-6)).value


def square_root(square):
    newton = lambda f, x: lax.fori_loop(0, 9, lambda _, x: x - f(x) / (2 * x), x)
    return lax.custom_root(
        lambda x: x * x - square(), jnp.ones(3), newton, lambda g, y: y / g(ONES)
    )


def with_constant_residual(w, ids):
    lookup = jax.custom_vjp(lambda w, ids: w[ids])
    pullback = lambda saved, g: (saved[0].at[saved[1]].add(g), None)
    lookup.defvjp(lambda w, ids: (w[ids], (jnp.asarray(np.zeros(11, np.float32)), ids)), pullback)
    return lookup(w, ids)


def with_constant_operand(w, ids):
    lookup = jax.custom_vjp(lambda w, start, ids: w[ids])
    pullback = lambda saved, g: (saved[0].at[saved[1]].add(g), None, None)
    lookup.defvjp(lambda w, start, ids: (w[ids], (start, ids)), pullback)
    return lookup(w, jnp.asarray(np.zeros(11, np.float32)), ids)


def with_closure(w, ids):
    ids = ids + 1
    lookup = jax.custom_vjp(lambda w: w[ids])
    lookup.defvjp(lambda w: (w[ids], None), lambda _, g: (jnp.zeros(11).at[ids].add(g),))
    return lookup(w)


def with_ids_made_inside(w, ids):
    ids = jnp.arange(3) + 2
    return odeint(lambda y, t: -w[ids] * y, ONES, jnp.array([0.0, 1.0]))


unknown_p = Primitive("someones_lookup")
unknown_p.def_impl(lambda w, ids: w[ids])
unknown_p.def_abstract_eval(lambda w, ids: w.update(shape=ids.shape))
mlir.register_lowering(unknown_p, mlir.lower_fun(lambda w, ids: w[ids], multiple_results=False))
ad.defjvp(
    unknown_p, lambda tangent, w, ids: (tangent * (ids[:, None] >= jnp.arange(11))).sum(1), None
)

LOOKUPS = {
    "cg": lambda w, ids: linalg.cg(lambda x: w[ids] * x, ONES)[0],
    "gmres": lambda w, ids: linalg.gmres(lambda x: w[ids] * x, ONES)[0],
    "cg, one id": lambda w, ids: linalg.cg(lambda x: w[ids[0]] * x, ONES)[0],
    "custom_root": lambda w, ids: square_root(lambda: w[ids]),
    "odeint": lambda w, ids: odeint(lambda y, t: -w[IDS] * y, ONES, jnp.array([0.0, 1.0])),
    "odeint, with arguments": lambda w, ids: odeint(
        lambda y, t, w: -w[IDS] * y, ONES, jnp.asarray(np.float32([0, 1])), w
    ),
    "diffrax": lambda w, ids: diffrax_solve(lambda y: -w[ids[0]] * y),
    "diffrax, direct": lambda w, ids: diffrax_solve(lambda y: -w[ids] * y, "DirectAdjoint"),
    "lineax": lambda w, ids: lineax_solve(lambda x: w[ids] * x),
    "a constant as a residual": with_constant_residual,
    "a constant as an operand": with_constant_operand,
    "a rule that closes over a value": with_closure,
    "an unknown primitive": unknown_p.bind,
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookup_is_right_and_is_sparse_or_has_its_line_named(name):
    loss = lambda w, ids: jnp.sin(LOOKUPS[name](w, ids)).sum()
    with warnings.catch_warnings(record=True, action="always") as caught:
        gradient = jax.jit(joh.grad(loss, sparse=True))(RATES, IDS)
    reports = [str(w.message) for w in caught if w.category is joh.DenseGradientWarning]
    assert len(reports) == (not isinstance(gradient, joh.RowSparse))
    assert all("test_solvers.py" in report for report in reports)
    assert_close(joh.todense(gradient), jax.jit(jax.grad(loss))(RATES, IDS), atol=1e-5)


@pytest.mark.parametrize(
    "lookup", [with_constant_residual, with_constant_operand, with_closure, with_ids_made_inside]
)
def test_backward_rule_that_jax_runs_outside_jit_is_run(lookup):
    loss = lambda w: jnp.sin(lookup(w, jnp.asarray(IDS))).sum()
    rates = jnp.asarray(RATES)
    assert_close(joh.todense(joh.grad(loss)(rates)), jax.grad(loss)(rates), atol=1e-5)


@pytest.mark.parametrize(
    "solve",
    [
        lambda A: linalg.cg(lambda x: A @ A.T @ x, ONES)[0],
        lambda A: jnp.linalg.solve(A, ONES),
        lambda A: jax.scipy.linalg.expm(A),
        lambda A: odeint(lambda y, t: jnp.tanh(A @ y), ONES, jnp.array([0.0, 1.0])),
        lambda A: diffrax_solve(lambda y: jnp.tanh(A @ y)),
        lambda A: diffrax_solve(lambda y: A.sum(0) * y),
        lambda A: lineax_solve(lambda x: A @ x),
    ],
)
def test_matrix_inside_a_solver_is_not_taken_for_a_table(solve):
    gradient = jax.eval_shape(joh.grad(lambda A: solve(A).sum(), sparse=True), spec(3, 3))
    assert gradient == spec(3, 3)

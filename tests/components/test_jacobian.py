import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from jaxonehot import ComponentArray
from tests.helpers import MB, assert_close, spec, temp_bytes

TREE = {"w": np.arange(6, dtype=np.float32).reshape(3, 2) / 6, "x": np.float32([1, -2]), "s": 0.5}


def on_tree(t):
    return {"y": jnp.tanh(t["w"] @ t["x"]), "outer": t["s"] * t["w"].T, "norm": t["x"] @ t["x"]}


def on_vector(p):
    return ComponentArray(on_tree(p))


def scalar(t):
    return jnp.sum(on_tree(t)["y"]) * t["s"] ** 2


def blocks(matrix, like):
    return {row: {column: matrix[row, column] for column in like[row]} for row in like}


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_jacobian_blocks_are_those_of_jax_on_a_dict(mode):
    expected = jax.jit(jax.jacobian(on_tree))(TREE)
    matrix = jax.jit(joh.jacobian(on_vector, mode=mode))(ComponentArray(TREE))
    assert matrix.shape == (10, 9)
    assert_close(blocks(matrix, expected), expected)
    assert_close(blocks(jax.jit(joh.jacobian(on_tree, mode=mode))(TREE), expected), expected)


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("mode", [None, "forward", "reverse"])
def test_hessian_blocks_are_those_of_jax_on_a_dict(mode, chunk_size):
    expected = jax.jit(jax.hessian(scalar))(TREE)
    hessian = joh.hessian(
        lambda p: (scalar(p), p.s), has_aux=True, mode=mode, chunk_size=chunk_size
    )
    matrix, aux = jax.jit(hessian)(ComponentArray(TREE))
    assert_close((blocks(matrix, expected), aux), (expected, 0.5))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_chunks_under_vmap_and_grad(p, mode):
    def run(chunk_size):
        jacobian = joh.jacobian(
            lambda p: jnp.sin(p[None] * p.rate), mode=mode, chunk_size=chunk_size
        )
        both = lambda p: (jacobian(p).data, jax.grad(lambda p: (jacobian(p) ** 2).sum())(p))
        return jax.jit(jax.vmap(both))(p * np.float32([[1], [2]]))

    assert_close(run(3), run(None), 1e-4)


def test_forward_mode_twice_goes_through_an_ode_solver():
    import diffrax

    def end(p):
        term = diffrax.ODETerm(lambda t, y, k: -k * y)
        options = {"args": p.k, "adjoint": diffrax.ForwardMode()}
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, p.y, **options).ys[0]

    # Two Euler steps give y * (1 - k / 2)**2.
    matrix = jax.jit(joh.hessian(end, mode="forward"))(ComponentArray(k=1.0, y=3.0))
    assert_close(matrix.data, np.float32([[1.5, -0.5], [-0.5, 0]]))


def poisson(p, ids, counts):
    log_rates = p.intercept + joh.MultiHot(ids, p.effects.size) @ p.effects
    return jnp.sum(jnp.exp(log_rates) - counts * log_rates)


@pytest.mark.parametrize(
    "derivative, width",
    [
        (joh.hessian(poisson), 1),
        (joh.hessian(poisson, mode="forward"), 3),
        (joh.hessian(poisson, mode="reverse"), 3),
        (joh.jacobian(jax.grad(poisson)), 8),
        (jax.grad(lambda *args: joh.hessian(poisson)(*args).sum()), 1),
    ],
)
def test_a_large_likelihood_fits_in_a_gigabyte(derivative, width):
    p = ComponentArray(intercept=0.0, effects=np.zeros(1999))
    ids, counts = spec(1_000_000, width, dtype=jnp.int32), spec(1_000_000)
    assert temp_bytes(derivative, p, ids, counts) < 1000 * MB


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_function_may_branch_on_its_values(mode):
    fun = lambda x: 2 * x if x[0] > 0 else x
    assert_close(joh.jacobian(fun, mode=mode)(jnp.ones(20)).data, 2 * np.eye(20))


def test_a_jacobian_of_a_jacobian_has_named_rows():
    twice = jax.jit(joh.jacobian(joh.jacobian(on_vector)))(ComponentArray(TREE))
    expected = jax.jit(jax.hessian(on_tree))(TREE)
    assert twice.labels()[0][:2] == ["y[0].w[0,0]", "y[0].w[0,1]"]
    assert_close(twice["y[2].w", "x"], expected["y"]["w"]["x"][2])
    assert_close(twice["outer[1,2].s", "w"], expected["outer"]["s"]["w"][1, 2])
    assert_close(twice["norm.x", "x"], expected["norm"]["x"]["x"])


def test_rows_of_matrices_that_are_bare_batched_or_in_a_tree(p):
    def fun(p):
        batched = joh.jacobian(lambda p: p.layer[None] ** 2)(p)
        return {"g": joh.jacobian(lambda p: p.decay**3)(p), "b": batched}

    twice = joh.jacobian(fun)(p)
    assert (twice["g.decay", "decay"], twice["b[0].bias[1].layer.bias[1]", :][6]) == (48, 2)
    bare = joh.jacobian(joh.jacobian(lambda p: p.layer.bias * p.rate))(p)
    assert bare["[1].rate", "layer.bias"].tolist() == [0, 1]


@pytest.fixture
def linear(p):
    """A square matrix that is not symmetric, and the Jacobian of multiplying by it."""
    dense = jnp.arange(64.0).reshape(8, 8)
    out = ComponentArray(u=np.zeros(3), v=np.zeros(5))
    return dense, joh.jacobian(lambda p: out.with_data(dense @ p.data))(p), out


def test_a_square_jacobian_has_outputs_on_its_rows(linear):
    dense, matrix, _ = linear
    assert_close([matrix["u", "decay"], matrix.T["decay", "u"]], [dense[:3, 7]] * 2)
    assert_close(matrix["v", "layer.weight"], dense[3:, 1:5].reshape(5, 2, 2))
    assert_close([matrix["u", "layer"], matrix[:, "rate"]], [dense[:3, 1:7], dense[:, 0]])
    assert_close([matrix[2, ["decay", "rate"]], matrix[1:3, -1]], [dense[2, ::-7], dense[1:3, 7]])
    assert "rows     (u: (3,), v: (5,))" in repr(matrix)
    with pytest.raises(KeyError, match="No component 'rate'"):
        matrix["rate", "u"]
    with pytest.raises(TypeError, match="a row and a column"):
        matrix["u"]


def test_products_and_arithmetic_carry_the_names(p, linear):
    dense, matrix, out = linear
    assert_close([matrix @ p, matrix @ p.data], [out.with_data(dense @ p.data)] * 2)
    assert_close([(out + 1) @ matrix, jnp.ones(8) @ matrix], [p.with_data(dense.sum(0))] * 2)
    damped = jnp.eye(8) + 2 * (matrix.T @ matrix)
    assert_close(damped["rate", "rate"], 1 + 2 * dense[:, 0] @ dense[:, 0])
    assert_close([matrix @ dense, jnp.trace(matrix)], [dense @ dense, jnp.trace(dense)])
    for wrong in (lambda: matrix @ out, lambda: matrix @ matrix, lambda: matrix + matrix.T):
        with pytest.raises(ValueError, match="layouts differ"):
            wrong()


def test_a_newton_step_solves_a_quadratic(p):
    loss = lambda q: jnp.sum(p * (q - 3) ** 2)
    step = jnp.linalg.solve(joh.hessian(loss)(p), jax.grad(loss)(p))
    assert_close(p - step, 0 * p + 3)


def test_a_bare_array_is_selected_with_a_colon(p):
    by_name = joh.jacobian(lambda p: p.rate * p.layer.weight)(p)
    assert_close([by_name[:, "rate"], by_name @ p], [p.layer.weight, 2 * p.layer.weight])
    assert_close(joh.jacobian(lambda x: x[0, 0] * p)(jnp.ones((2, 4)))["decay", :][0, 0], p.decay)


def test_argnums_aux_and_keywords(p):
    f = lambda scale, p, *, power: (scale * p.decay**power, {"seen": p.rate})
    for derivative, row, expected in [(joh.jacobian, slice(None), 48), (joh.hessian, "decay", 6)]:
        matrix, aux = derivative(f, argnums=1, has_aux=True)(3.0, p, power=2)
        assert (matrix[row, "decay"], aux) == (expected, {"seen": 1})


def test_batch_axes_lead_the_blocks(p):
    scales = jnp.arange(8.0)
    mapped = jax.vmap(joh.jacobian(lambda p: p * p))(scales[:, None] * p)
    assert_close(mapped["decay", "decay"], 16 * scales)
    assert_close(joh.jacobian(lambda p: scales[:, None] * p)(p)["rate", "rate"], scales)
    for axis in (1, 2):
        moved = jax.vmap(joh.jacobian(lambda p: p * p), out_axes=axis)(scales[:, None] * p)
        with pytest.raises(ValueError, match="changed or moved"):
            moved["decay", "decay"]


def test_a_jacobian_can_be_differentiated(p):
    grads = jax.grad(lambda p: joh.jacobian(lambda q: q**3)(p)["decay", "decay"])(p)
    assert_close(grads, 6 * p * p.mask("decay"))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda p: joh.hessian(lambda p: p.layer.bias)(p), TypeError, r"scalar .* got \(2,\)"),
        (lambda p: joh.jacobian(jnp.sin)(p[None]), ValueError, "batch axes"),
        (lambda p: joh.jacobian(jnp.sin, mode="up"), ValueError, "got 'up'"),
        (lambda p: joh.hessian(jnp.sin, mode="up"), ValueError, "got 'up'"),
        (lambda p: joh.hessian(jnp.sin, chunk_size=0), ValueError, "1 or more, got 0"),
        (lambda p: joh.jacobian(jnp.sin)(p.astype(int)), TypeError, "argument, got int32"),
        (lambda p: joh.jacobian(lambda p: 1j * p)(p), TypeError, "result, got complex64"),
        (lambda p: joh.jacobian(jnp.sin, (0, 1)), TypeError, "one integer"),
        (lambda p: joh.jacobian(jnp.sin, 1)(p), TypeError, "argnums is 1"),
        (lambda p: joh.jacobian(jnp.sin, has_aux=True)(p), TypeError, "must return a pair"),
    ],
)
def test_misuse_is_explained(p, call, error, message):
    with pytest.raises(error, match=message):
        call(p)


def test_a_function_may_cache_an_array_on_its_first_call():
    scales = functools.cache(lambda: jnp.arange(17.0))
    H = joh.hessian(lambda v: v**2 @ scales())(jnp.ones(17))
    assert H.diagonal().tolist() == list(range(0, 34, 2))

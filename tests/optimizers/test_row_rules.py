"""Whatever treats each row alone runs on the touched rows. Whatever does not is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.sparsify.layouts import smoothed

IDS = [4, 0, 4, joh.PAD, 2, 5]
TOUCHED = np.isin(np.arange(6), IDS)


def row_numbers(g):
    return jnp.arange(len(g))[:, None]


def gram(g):
    return jnp.einsum("ri,rj->rij", g, g) + jnp.eye(g.shape[1])


def newton_root(g):
    return lax.fori_loop(0, 3, lambda _, x: (x + (g * g + 1) / x) / 2, jnp.ones_like(g))


ROW_WISE = {
    "frozen by arange": lambda g: g * (row_numbers(g) >= 2),
    "frozen by isin": lambda g: jnp.where(jnp.isin(row_numbers(g), jnp.array([0, 3])), 0, g),
    "frozen by a built mask": lambda g: g * jnp.ones(len(g)).at[jnp.array([0, 3])].set(0)[:, None],
    "one row set": lambda g: g.at[0].set(0),
    "one row set from the end": lambda g: g.at[-2].set(jnp.arange(4.0)),
    "one entry added to": lambda g: g.at[2, 1].add(5),
    "some rows scaled": lambda g: g.at[1:3].multiply(jnp.array([[2.0], [3.0]])),
    "a row past the end, dropped": lambda g: g.at[len(g) + 2].set(0),
    "a row past the end, clipped": lambda g: g.at[len(g) + 2].set(0, mode="clip"),
    "rows set by a list": lambda g: g.at[jnp.array([4, -1, 9])].set(jnp.arange(3.0)[:, None]),
    "rows scaled by a list": lambda g: g.at[jnp.array([2, 0, 2])].multiply(jnp.tri(3, 4) + 2),
    "entries added to by lists": lambda g: g.at[jnp.array([2, 2, 2]), jnp.array([1, 3, 1])].add(5),
    "listed rows, clipped": lambda g: g.at[jnp.array([9, 0])].max(jnp.eye(2, 4), mode="clip"),
    "every other row": lambda g: g.at[::2].subtract(1).at[np.arange(6) < 2].min(0),
    "a block replaced": lambda g: lax.dynamic_update_slice(g, jnp.tri(2, 3), (5, 1)),
    "mapped over rows": lambda g: lax.map(lambda row: row / (1 + row @ row), g),
    "largest, roughly": lambda g: lax.optimization_barrier(g) * lax.approx_max_k(g, 2)[0][:, 1:],
    "ranges joined": lambda g: jnp.concatenate([jnp.tri(1, 4), 0.1 * g[1:3], jnp.abs(g[3:] - 1)]),
    "range normalised": lambda g: jnp.vstack([g[:3], g[3:] / jnp.abs(g[3:] + 9).max(1)[:, None]]),
    "range padded": lambda g: jnp.pad(g[1:5, 1:], [(1, 1), (1, 0)], constant_values=2),
    "joined mask": lambda g: g * jnp.concatenate([jnp.zeros((2, 4)), jnp.ones((len(g) - 2, 4))]),
    "flattened": lambda g: jnp.clip(g.ravel(), -0.5, 1).reshape(g.shape),
    "in blocks": lambda g: jax.nn.softmax(g.reshape(-1, 2)).reshape(g.shape),
    "statistics of the flattened": lambda g: g / jnp.vdot(g, g + 1) / jnp.linalg.norm(g.ravel()),
    "iota of both axes": lambda g: jnp.tril(g),
    "rates by linspace": lambda g: g * jnp.linspace(0.5, 2, len(g))[:, None],
    "rates by the row's bits": lambda g: g / (1 + (row_numbers(g) >> 1)),
    "transposed": lambda g: (g.T * jnp.arange(len(g)) / jnp.linalg.norm(g.T + 1, axis=0)).T,
    "mixed columns": lambda g: (jnp.tri(4) @ g.T).T,
    "columns picked": lambda g: g[:, jnp.array([2, 0, 0, 1])],
    "columns rolled": lambda g: jnp.roll(g, 1, axis=1),
    "column set": lambda g: g.at[:, 1].set(g[:, 0]),
    "columns moved": lambda g: lax.dynamic_update_slice_in_dim(
        g, lax.dynamic_slice_in_dim(g, jnp.int32(2), 2, 1), jnp.int32(1), 1
    ),
    "columns padded": lambda g: jnp.pad(g[:, ::2], [(0, 0), (1, 1)], constant_values=1),
    "split and stacked": lambda g: jnp.stack(jnp.split(g, 2, 1)).prod(0).repeat(2, 1),
    "unstacked and tiled": lambda g: jnp.tile(jnp.unstack(g, axis=1)[1][:, None], (1, 4)),
    "reshaped": lambda g: g.reshape(-1, 2, 2).swapaxes(1, 2).reshape(g.shape),
    "sorted": lambda g: jnp.sort(g, 1) - jnp.median(g, 1, keepdims=True),
    "largest kept": lambda g: jnp.where(g >= lax.top_k(g, 2)[0][:, 1:], g, 0),
    "taken along rows": lambda g: jnp.take_along_axis(g, jnp.argsort(g, 1), 1),
    "set under vmap": jax.vmap(lambda row: row.at[row.argmax()].set(0)),
    "looked up in a shared vector": lambda g: jnp.array([1.0, 5.0])[(g > 0).astype(int)],
    "cumulative": lambda g: lax.cumlogsumexp(g, 1) + jax.nn.softmax(g),
    "convolved": jax.vmap(lambda row: jnp.convolve(row, jnp.array([1.0, 2.0, 1.0]), "same")),
    "window": lambda g: lax.reduce_window(g, 0.0, lax.add, (1, 3), (1, 1), "SAME"),
    "fft": lambda g: jnp.fft.fft(g).real,
    "exponents changed": lambda g: jnp.ldexp(g, row_numbers(g)) + jnp.frexp(g)[0],
    "put in buckets": lambda g: g * jnp.searchsorted(jnp.array([-1.0, 0.0, 0.5]), g),
    "bits cleared": lambda g: (g.view(jnp.uint32) >> 16 << 16).view(jnp.float32),
    "preconditioned": lambda g: jax.scipy.linalg.solve_triangular(
        jnp.linalg.cholesky(gram(g)), g[..., None], lower=True
    )[..., 0],
    "solved": lambda g: jnp.linalg.solve(gram(g), g[..., None])[..., 0],
    "smoothed": smoothed,
    "decomposed": lambda g: (
        jnp.linalg.eigvalsh(gram(g))
        + jnp.linalg.svdvals(gram(g)) * jnp.abs(jnp.linalg.qr(gram(g)).R).diagonal(axis1=1, axis2=2)
    ),
    "cond under vmap": jax.vmap(lambda row: lax.cond(row.sum() > 0, jnp.sin, jnp.cos, row)),
    "checkpoint": jax.checkpoint(jnp.tanh),
    "loop": newton_root,
    "scan over columns": lambda g: (
        lax.scan(lambda c, x: (c / 2 + x, c - x), g[:, 0], g.T, reverse=True)[1].T
    ),
    "statistic of a transpose": lambda g: g / (1 + jnp.abs(g.T).max(1)),
    "count of nonzeros": lambda g: g / (1 + jnp.count_nonzero(g + 1)),
}

MIXING = {
    "rolled": lambda g: jnp.roll(g, 1, 0),
    "ranges swapped": lambda g: jnp.concatenate([g[3:], g[:3]]),
    "ranges added": lambda g: jnp.concatenate([g[:3] + g[3:], g[3:]]),
    "range shifted by padding": lambda g: jnp.pad(g[1:], [(0, 1), (0, 0)]),
    "blocks across rows": lambda g: jax.nn.softmax(g.reshape(-1, 3)).reshape(g.shape),
    "flattened and summed up": lambda g: jnp.cumsum(g.ravel()).reshape(g.shape),
    "one row read": lambda g: g - g[0],
    "rows picked": lambda g: g[jnp.array([1, 0, 2, 3, 5, 4])],
    "row copied": lambda g: g.at[0].set(g[1]),
    "rows set from others": lambda g: g.at[jnp.array([1, 2])].set(g[:2]),
    "map that reads the table": lambda g: lax.map(lambda row: row + g[0], g),
    "each row with each": lambda g: (g @ g.T) @ jnp.ones_like(g),
    "outer difference": lambda g: g * (g[:, :1] - g[:, 0]).max(1, keepdims=True),
    "reshaped across rows": lambda g: g.reshape(4, 6).T,
    "window over rows": lambda g: lax.reduce_window(g, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
    "scan over rows": lambda g: lax.scan(lambda c, x: (c + x, c), jnp.zeros(4), g)[1],
    "statistic that knows the ids": lambda g: g / (g + row_numbers(g)).sum(),
    "statistic of a changed row": lambda g: g / g.at[1].set(7).sum(),
    "smoothed over rows": lambda g: smoothed(g.T).T,
    "fft over rows": lambda g: jnp.fft.fft(g, axis=0).real,
}

UNKNOWN = {
    "while": lambda g: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, g),
    "scan": lambda g: lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), g),
    "pure_callback": lambda g: jax.pure_callback(np.sin, g, g),
    "reduce": lambda g: g * lax.reduce(g, 0.0, jnp.hypot, [1])[:, None],
}


def rule_of(fun):
    return joh.lazy(optax.stateless(lambda grads, params: fun(grads)))


@pytest.mark.parametrize("name", ROW_WISE)
def test_touched_rows_get_their_dense_update(name, rng):
    fun = ROW_WISE[name]
    grad = joh.RowSparse(IDS, rng.normal(size=(6, 4)).astype(np.float32), (6, 4))
    both = lambda grad: (rule_of(fun).update(grad, ())[0].todense(), fun(grad.todense()))
    ours, dense = jax.jit(both)(grad)
    assert_close(ours, np.where(TOUCHED[:, None], dense, 0), atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "frozen by arange",
        "one row set",
        "rows set by a list",
        "mapped over rows",
        "joined mask",
        "in blocks",
        "transposed",
        "loop",
        "solved",
    ],
)
def test_step_costs_its_batch(name):
    def step(table, ids, rows):
        return rule_of(ROW_WISE[name]).step(joh.RowSparse(ids, rows, table.shape), (), table)[0]

    arguments = spec(10**7, 4), spec(8, dtype=jnp.int32), spec(8, 4)
    assert temp_bytes(step, *arguments, donate_argnums=0) < MB


@jax.custom_jvp
def straight_through(x, scale):
    return jnp.round(x * scale)


straight_through.defjvps(
    lambda change, result, x, scale: change * jnp.cos(x),
    lambda change, result, x, scale: change * x,
)


@jax.custom_vjp
def sign_with_slope(x):
    return jnp.sign(x)


sign_with_slope.defvjp(
    lambda x: (sign_with_slope(x), x), lambda x, change: (change * x * np.arange(4, dtype="f"),)
)

OWN_DERIVATIVE = {
    "custom_jvp": lambda g: straight_through(g, jnp.sum(g * g)),
    "custom_vjp": sign_with_slope,
    "at a kink": lambda g: jax.nn.softplus(g - lax.stop_gradient(g)),
    "solved": ROW_WISE["solved"],
    "exponents changed": ROW_WISE["exponents changed"],
}


@pytest.mark.parametrize("name", OWN_DERIVATIVE)
def test_function_keeps_its_own_derivative(name, rng):
    fun = OWN_DERIVATIVE[name]
    rows = rng.normal(size=(6, 4)).astype(np.float32)

    def ours(grad):
        return rule_of(fun).update(grad, ())[0].todense()

    def dense(grad):
        return jnp.where(TOUCHED[:, None], fun(grad.todense()), 0)

    def derivatives(update):
        first = jax.grad(lambda rows: jnp.sin(update(joh.RowSparse(IDS, rows, (6, 4)))).sum())
        return jax.jit(jax.value_and_grad(lambda rows: jnp.sin(first(rows)).sum()))(rows)

    assert_close(derivatives(ours), derivatives(dense), 1e-3, 1e-3)


def test_derivative_that_mixes_rows_is_refused():
    centred = jax.custom_jvp(lambda x: 2 * x)
    centred.defjvps(lambda change, result, x: change - change.mean(0))
    total = lambda rows: rule_of(centred).update(joh.RowSparse(IDS, rows, (6, 4)), ())[0].rows.sum()
    with pytest.raises(ValueError, match="cannot differentiate this step"):
        jax.eval_shape(jax.grad(total), jnp.ones((6, 4)))


@pytest.mark.parametrize("name", MIXING)
def test_what_mixes_rows_is_refused(name):
    grad = joh.RowSparse(IDS, jnp.ones((6, 4)), (6, 4))
    with pytest.raises(ValueError, match="lazy cannot run") as refusal:
        rule_of(MIXING[name]).update(grad, ())
    assert "unknown" not in str(refusal.value)


@pytest.mark.parametrize("name", UNKNOWN)
def test_unknown_operation_is_called_unknown(name):
    grad = joh.RowSparse(IDS, jnp.ones((6, 4)), (6, 4))
    with pytest.raises(ValueError, match=rf"an operation that is unknown to lazy \(`{name}`\)"):
        rule_of(UNKNOWN[name]).update(grad, ())


@pytest.mark.parametrize(
    "fun",
    [lambda g: g + g.T, lambda g: g.T, lambda g: g * g.sum(1), lambda g: g.sum(0)[:, None]],
)
def test_square_table_does_not_hide_mixing(fun):
    with pytest.raises(ValueError, match="lazy cannot run"):
        rule_of(fun).step(joh.RowSparse([1], jnp.ones((1, 3)), (3, 3)), (), jnp.ones((3, 3)))


@pytest.mark.parametrize("shape", [(1,), (1, 1), (1, 3), (3, 3), (3, 1, 3)])
@pytest.mark.parametrize("tx", [optax.novograd(0.1), joh.rowwise_adagrad(0.1)])
def test_other_axes_may_be_as_long_as_the_row_axis(shape, tx, rng):
    table, rows = rng.normal(size=(2, *shape)).astype(np.float32)
    tx = joh.lazy(tx)
    step = jax.jit(lambda grad: tx.step(grad, tx.init(table), table))
    assert_close(step(joh.RowSparse(np.arange(shape[0]), rows, shape)), step(rows))


def test_rows_are_frozen_by_their_numbers():
    freeze = optax.stateless(lambda update, params: update * (row_numbers(update) >= 2))
    tx = joh.lazy(optax.chain(optax.adamw(0.1, weight_decay=0.5), freeze))
    table = jnp.full((3, 1), 2.0)
    table, _ = tx.step(joh.RowSparse([0, 2], jnp.ones((2, 1)), (3, 1)), tx.init(table), table)
    assert_close(table[:, 0], jnp.array([2, 2, 1.8]))


def test_state_with_its_rows_on_another_axis_is_refused():
    def update(grads, state, params=None):
        return grads, state + grads.T

    tx = joh.lazy(optax.GradientTransformation(lambda table: jnp.zeros_like(table.T), update))
    with pytest.raises(ValueError, match="rows do not lie along axis 0"):
        tx.update(joh.RowSparse([1], jnp.ones((1, 2)), (3, 2)), tx.init(jnp.ones((3, 2))))

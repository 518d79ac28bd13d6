"""Ways in which a loss may look a table up. Each takes the table and ids of shape (4, 3)."""

import jax
import jax.numpy as jnp
from jax import lax

import jaxonehot as joh


@jax.custom_vjp
def _halved_gradient(x):
    return x


_halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


@jax.custom_vjp
def _their_lookup(table, ids):
    return table[ids]


_their_lookup.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda saved, g: (jnp.zeros_like(saved[0]).at[saved[1]].add(3 * g), None),
)


@jax.custom_jvp
def _their_jvp(table, ids):
    return table[ids]


_their_jvp.defjvp(lambda primals, tangents: (_their_jvp(*primals), 2 * tangents[0][primals[1]]))


@jax.custom_vjp
def _rounded_straight_through(x):
    return jnp.round(4 * x).astype(jnp.int8) / jnp.float32(4)


_rounded_straight_through.defvjp(
    lambda x: (_rounded_straight_through(x), x), lambda x, g: (jnp.where(abs(x) < 1, g, 0),)
)


@jax.custom_vjp
def _clipped_gradient(x):
    return x


_clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def ragged(ids, height):
    ids = ids.ravel()
    offsets = jnp.array([0, 1, 1, len(ids) - 1])
    return joh.MultiHot.from_offsets(ids - 1, offsets, height, ids / 3)


def scanned(lookup, W, ids):
    def step(h, i):
        h = jnp.tanh(h + lookup(W, i).reshape(-1, W.shape[1]).sum(0))
        return h, h

    return lax.scan(step, jnp.zeros(W.shape[1]), ids)[1]


def index(W, ids):
    return W[ids]


def _branch_on_each(W, i):
    return lax.cond(i % 2 == 0, lambda: W[i], lambda: 2 * W[i // 2])


SPARSE = {
    "index": index,
    "take": lambda W, ids: jnp.take(W, ids, axis=0),
    "take clipped": lambda W, ids: jnp.take(W, 3 * ids - 5, axis=0, mode="clip"),
    "take filled": lambda W, ids: jnp.take(W, 3 * ids - 20, axis=0, fill_value=0.5),
    "out of range": lambda W, ids: W[5 * ids - 30],
    "uint8 ids": lambda W, ids: W[ids.astype(jnp.uint8)],
    "one-hot": lambda W, ids: joh.OneHot(ids, len(W)) @ W,
    "multi-hot": lambda W, ids: joh.MultiHot(ids - 1, len(W), ids / 3) @ W,
    "ragged bags": lambda W, ids: ragged(ids, len(W)) @ W,
    "ragged bags in scan": lambda W, ids: scanned(lambda W, i: ragged(i, len(W)) @ W, W, ids),
    "ragged bags in cond": lambda W, ids: lax.cond(
        ids[0, 0] > 2, lambda: ragged(ids, len(W)) @ W, lambda: ragged(ids[0], len(W)) @ W
    ),
    "vmap of ragged bags": jax.vmap(lambda W, ids: ragged(ids, len(W)) @ W, (None, 0)),
    "summed bags": lambda W, ids: W[ids].sum(1),
    "summed over the batch": lambda W, ids: W[ids].mean(0),
    "weighted bags": lambda W, ids: (W[ids] * (ids / 7)[..., None]).sum(1),
    "scaled columns": lambda W, ids: (W[ids] * jnp.arange(W.shape[1])).sum(1),
    "twice": lambda W, ids: W[ids] * W[ids[::-1]],
    "scalar id": lambda W, ids: W[ids[0, 0]],
    "fixed id": lambda W, ids: W[3],
    "fixed range as well": lambda W, ids: W[ids[0]] + W[1:4],
    "window": lambda W, ids: lax.dynamic_slice_in_dim(W, ids[0, 0] + 6, 3),
    "windows": lambda W, ids: jax.vmap(lambda i: lax.dynamic_slice_in_dim(W, i, 2))(ids[0]),
    "part of a row": lambda W, ids: W[ids[0], 1:],
    "entries": lambda W, ids: W[ids, ids % 2],
    "take_along_axis": lambda W, ids: jnp.take_along_axis(W, ids[:, :1], axis=0),
    "jit": jax.jit(lambda W, ids: jax.jit(index)(W, ids) + W[ids]),
    "vmap": lambda W, ids: jax.vmap(lambda i: W[i])(ids.ravel()),
    "vmap on axis 1": jax.vmap(index, (None, 1), 2),
    "scan": lambda W, ids: scanned(index, W, ids),
    "nested scan": lambda W, ids: scanned(lambda W, i: scanned(index, W, i), W, ids),
    "scan of one-hots": lambda W, ids: scanned(lambda W, x: x @ W, W, joh.OneHot(ids, len(W))),
    "fori_loop": lambda W, ids: lax.fori_loop(0, 3, lambda t, h: h * W[ids[0, t]], W[ids[1, 0]]),
    "carried table": lambda W, ids: lax.scan(lambda W, i: (W, W[i]), W, ids)[1],
    "cond": lambda W, ids: lax.cond(ids[0, 0] > 2, lambda: W[ids].sum(0), lambda: W[ids[1]]),
    "learned weights in cond": lambda W, ids: lax.cond(
        ids[0, 0] > 2, lambda: joh.MultiHot(ids, len(W), W[ids, 0]) @ W, lambda: W[ids[:, 0]]
    ),
    "cond in checkpoint": jax.checkpoint(
        lambda W, ids: lax.cond(ids[0, 0] > 2, lambda: jnp.sin(W[ids[0]]), lambda: W[ids[1]])
    ),
    "cond, one side": lambda W, ids: lax.cond(ids[0, 0] > 2, lambda: W[ids].sum(), lambda: 1.0),
    "switch": lambda W, ids: lax.switch(
        ids[0, 0] % 3, [lambda W, k=k: k * W[ids[:k]].sum((0, 1)) for k in (1, 2, 3)], W
    ),
    "vmap of cond": lambda W, ids: jax.vmap(_branch_on_each, (None, 0))(W, ids.ravel()),
    "cond in scan": lambda W, ids: scanned(_branch_on_each, W, ids.ravel()),
    "checkpoint": jax.checkpoint(lambda W, ids: jnp.sin(W[ids])),
    "one-hot in checkpoint": jax.checkpoint(lambda W, ids: jax.nn.one_hot(ids, len(W)) @ W),
    "checkpoint in scan": lambda W, ids: scanned(jax.checkpoint(index), W, ids),
    "custom_vjp lookup": _their_lookup,
    "custom_jvp lookup": _their_jvp,
    "custom_vjp on the table": lambda W, ids: _halved_gradient(W)[ids],
    "custom_jvp on the table": lambda W, ids: jax.nn.relu(W)[ids],
    "softplus": lambda W, ids: W[ids] + jax.nn.softplus(W)[ids],
    "softplus, in scan": lambda W, ids: scanned(index, jax.nn.softplus(W), ids),
    "softplus, inside scan": lambda W, ids: scanned(lambda W, i: jax.nn.softplus(W)[i], W, ids),
    "softplus, pooled": lambda W, ids: ragged(ids, len(W)) @ jax.nn.softplus(W),
    "activations, in scan": lambda W, ids: scanned(
        index, jax.nn.log_sigmoid(jax.nn.gelu(W) + jax.nn.elu(W) * jax.nn.relu6(W)), ids
    ),
    "checkpointed function, in scan": lambda W, ids: scanned(
        index, jax.checkpoint(jnp.tanh)(W), ids
    ),
    "straight through, in scan": lambda W, ids: scanned(index, _rounded_straight_through(W), ids),
    "scaled, vmap of cond of one-hots": lambda W, ids: jax.vmap(
        lambda i: lax.cond(i % 2, lambda W: joh.OneHot(i, len(W)) @ W, lambda W: W[i], 2 * W)
    )(ids.ravel()),
    "scaled": lambda W, ids: (-W * 8 / 3)[ids],
    "scaled, out of range": lambda W, ids: (W * 8)[5 * ids - 30],
    "scaled, filled": lambda W, ids: jnp.take(W * 8, 3 * ids - 20, axis=0, fill_value=0.5),
    "scaled, in scan": lambda W, ids: scanned(index, W * jnp.arange(W.shape[1]) + 1, ids),
    "scaled, one-hot in scan": lambda W, ids: scanned(
        lambda W, i: joh.OneHot(i, len(W)) @ W, W / 4, ids
    ),
    "scaled by a row of itself": lambda W, ids: (W * W[ids[0, 0]])[ids],
    "widened and reshaped": lambda W, ids: (W * W.sum(1, keepdims=True)).reshape(-1, 2, 2)[ids],
    "placed": lambda W, ids: jax.device_put(2 * W)[ids],
    "cast": lambda W, ids: W.astype(jnp.float16).astype(jnp.float32)[ids],
    "reshaped rows": lambda W, ids: W.reshape(len(W), 2, -1)[ids],
    "softplus, reshaped": lambda W, ids: jax.nn.softplus(W).reshape(len(W), 2, -1)[ids],
    "reshaped, tanh, in scan": lambda W, ids: scanned(
        lambda W, i: jnp.tanh(W.reshape(len(W), 2, -1))[i].reshape(3, -1), W, ids
    ),
    "jax.nn.one_hot": lambda W, ids: jax.nn.one_hot(ids, len(W)) @ W,
    "dot": lambda W, ids: jnp.dot(joh.MultiHot(ids, len(W), ids / 3), W),
    "einsum": lambda W, ids: jnp.einsum("vd,abv->dba", W, joh.OneHot(ids, len(W))),
    "flipped rows": lambda W, ids: jnp.flip(W, 1)[ids],
    "flipped, in scan": lambda W, ids: scanned(index, jnp.tanh(W[:, ::-1]), ids),
    "flipped, pooled": lambda W, ids: ragged(ids, len(W)) @ jnp.flip(W, 1),
    "flipped, custom lookup": lambda W, ids: _their_lookup(jnp.flip(W, 1), ids),
}

DENSE = {
    "L2 term": lambda W, ids: W[ids].sum() + (W**2).sum(),
    "tied softmax": lambda W, ids: jax.nn.log_softmax(W[ids] @ W.T),
    "columns": lambda W, ids: W[:, ids % 2].sum() * W[ids],
    "gradient clipped after its rows are added": lambda W, ids: _clipped_gradient(W)[ids],
    "rows sorted": lambda W, ids: jnp.sort(W, 0)[ids],
    "custom lookup, and L2": lambda W, ids: _their_lookup(W, ids).sum() + (W**2).sum(),
    "no rule": lambda W, ids: jnp.cumsum(W, 0)[ids],
    "normalised": lambda W, ids: (W / jnp.linalg.norm(W))[ids],
    "dense in one branch": lambda W, ids: lax.cond(ids[0, 0] > 2, lambda: W[ids].sum(), W.sum),
    "changed by a loop": lambda W, ids: lax.scan(lambda W, i: (0.5 * W, W[i]), W, ids)[1],
    "joined": lambda W, ids: jnp.concatenate([W, jnp.ones_like(W)])[ids].sum() * W[:, 0],
}


def loss_of(form):
    return lambda W, ids: jnp.sin(form(W, ids)).sum()

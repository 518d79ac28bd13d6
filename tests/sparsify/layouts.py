"""Stacks, columns, grids and one-hots however they are written, for a table of any height `n`.

Each is the table's shape, with `N` for the height, the index axes of its gradient, and a function
of the table and of ids of shape (4, 3), which are below 11.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import sparse as jsparse
from jax.scipy.ndimage import map_coordinates

import jaxonehot as joh
from tests.sparsify.forms import index, ragged, scanned

N = None
TABLE = (N, 4)
STACK = (3, N, 4)
COLUMNS = (4, N)
FEATURES = np.arange(3)
MIXER = np.random.default_rng(1).normal(size=(4, 4)).astype(np.float32)
hot = jax.nn.one_hot


def shape_with(shape, height):
    return tuple(height if size is N else size for size in shape)


@jax.custom_jvp
def centred(W):
    return W - W.mean(-1, keepdims=True)


# It is not the body's derivative, so a result shows which of the two was used.
centred.defjvps(lambda tangent, result, W: jnp.cos(W) * tangent.sum(-1, keepdims=True))


def unit_rows(W):
    return W / jnp.linalg.norm(W, axis=-1, keepdims=True)


def smoothed(W):
    ones = jnp.ones_like(W)
    return lax.linalg.tridiagonal_solve(-ones, 3 * ones, -ones, W[..., None])[..., 0]


def by_feature(lookup, tables, ids):
    return jnp.stack([lookup(table, ids[:, feature]) for feature, table in enumerate(tables)])


STACKED = {
    "indexed at once": lambda S, ids: S[FEATURES, ids],
    "indexed twice": lambda S, ids: by_feature(index, [S[f] for f in range(3)], ids),
    "iterated": lambda S, ids: by_feature(index, S, ids),
    "unstacked": lambda S, ids: by_feature(index, jnp.unstack(S), ids),
    "split": lambda S, ids: by_feature(lambda W, i: W[0, i], jnp.split(S, 3), ids),
    "mapped": jax.vmap(index, (0, 1)),
    "mapped take": jax.vmap(lambda W, i: jnp.take(W, 3 * i - 5, 0, fill_value=0.5), (0, 1)),
    "mapped bags": jax.vmap(lambda W, i: joh.MultiHot(i - 1, len(W), i / 3) @ W, (0, 1)),
    "mapped ragged bags": jax.vmap(lambda W, i: ragged(i, len(W)) @ W, (0, 1)),
    "mapped one-hots": jax.vmap(lambda W, i: hot(i, len(W)) @ W, (0, 1)),
    "take_along_axis": lambda S, ids: jnp.take_along_axis(S, ids.T[..., None], 1),
    "flattened": lambda S, ids: S.reshape(-1, 4)[ids + FEATURES * S.shape[1]],
    "scanned": lambda S, ids: lax.scan(lambda h, x: (h * x[0][x[1]], h), MIXER, (S, ids.T))[0],
    "lax.map": lambda S, ids: lax.map(lambda x: x[0][x[1]], (2 * S, ids.T)),
    "fori_loop": lambda S, ids: lax.fori_loop(0, 3, lambda f, h: h + S[f][ids[:, f]], MIXER),
    "chosen by data": lambda S, ids: S[ids[0, 0] % 3][ids],
    "einsum": lambda S, ids: jnp.einsum("bfv,fvd->bd", hot(ids, S.shape[1]), S),
    "batched product": lambda S, ids: hot(ids.T, S.shape[1]) @ S,
    "normalised": lambda S, ids: unit_rows(S)[FEATURES, ids],
    "in cond": lambda S, ids: lax.cond(ids[0, 0] > 2, lambda: S[0][ids], lambda: S[:, ids].sum(0)),
    "shared ids as well": lambda S, ids: S[FEATURES, ids] + S[:, ids[0]].sum(0),
    "in checkpoint": jax.checkpoint(lambda S, ids: jnp.sin(S[FEATURES, ids])),
}

ALONG_COLUMNS = {
    "indexed": lambda W, ids: W[:, ids],
    "take": lambda W, ids: jnp.take(W, ids, axis=1),
    "out of range": lambda W, ids: W[:, 5 * ids - 30],
    "transposed": lambda W, ids: W.T[ids],
    "one-hots": lambda W, ids: jax.vmap(lambda x: W @ x)(hot(ids[0], W.shape[1])),
    "OneHot": lambda W, ids: joh.OneHot(ids, W.shape[1]) @ W.T,
    "scores": lambda W, ids: (MIXER @ W + 1)[:, ids],
    "in scan": lambda W, ids: lax.scan(lambda h, i: (jnp.tanh(h + W[:, i]), h), MIXER[:, :3], ids)[
        0
    ],
    "fixed ones as well": lambda W, ids: W[:, ids[0]] + W[:, :3] * W[:, 5:6],
    "window": lambda W, ids: lax.dynamic_slice_in_dim(W, ids[0, 0], 2, axis=1),
}

BEFORE_THE_LOOKUP = {
    "rows sliced": lambda W, ids: W[1:][ids],
    "sliced and plain": lambda W, ids: W[1:][ids] * W[ids],
    "low rank, and fixed rows": lambda W, ids: (T := W @ MIXER)[ids] * T[0] + T[1:4],
    "columns sliced": lambda W, ids: W[:, :2][ids],
    "bias column": lambda W, ids: W[:, 1:][ids] + W[:, 0][ids][..., None],
    "strided": lambda W, ids: W[1::2][ids // 2],
    "split": lambda W, ids: jnp.split(W, 2, 1)[1][ids] + jnp.split(W, [1])[1][ids, :2],
    "padded": lambda W, ids: jnp.pad(W, [(2, 1), (1, 0)], constant_values=0.5)[ids],
    "padded between": lambda W, ids: lax.pad(W, 0.5, [(-1, 0, 1), (0, 0, 0)])[ids],
    "joined rows": lambda W, ids: jnp.concatenate([MIXER, W[2:], -W])[2 * ids],
    "joined columns": lambda W, ids: jnp.hstack([W, W**2])[ids],
    "stacked": lambda W, ids: jnp.stack([W[1:], W[:-1]])[ids % 2, ids],
    "tiled": lambda W, ids: jnp.tile(W, (2, 2))[2 * ids],
    "rolled": lambda W, ids: jnp.roll(W, 2, 0)[ids],
    "flipped": lambda W, ids: jnp.flip(W)[ids],
    "a column beside the rest": lambda W, ids: W[ids, 1:] + W[ids, 0][..., None],
    "halves": lambda W, ids: W[ids, :2] * jax.vmap(lambda i: W[i, 2:])(ids[0]),
    "columns reordered": lambda W, ids: W[ids][..., np.array([2, 0, 3, 1])],
    "norms": lambda W, ids: jnp.linalg.norm(W, axis=1)[ids],
    "unit rows": lambda W, ids: unit_rows(W)[ids],
    "a custom derivative of rows": lambda W, ids: centred(W)[ids],
    "smoothed rows": lambda W, ids: smoothed(W)[ids],
    "softmax of rows": lambda W, ids: jax.nn.softmax(W)[ids],
    "sorted rows": lambda W, ids: jnp.cumsum(jnp.sort(W), 1)[ids, ids % 4],
    "low rank": lambda W, ids: (W @ MIXER)[ids],
    "a network": lambda W, ids: (jax.nn.softplus(W @ MIXER + 1) @ MIXER)[ids],
    "one score each": lambda W, ids: (MIXER @ W.T)[np.arange(4), ids[:, 0]],
    "row of padding": lambda W, ids: (W.at[0].set(0) @ MIXER)[ids],
    "masked rows": lambda W, ids: jnp.where(jnp.arange(len(W))[:, None] > 2, W, 0).T[:, ids],
    "mapped over rows": lambda W, ids: lax.map(jnp.cumsum, W)[ids],
    "sliced, pooled": lambda W, ids: ragged(ids, len(W) - 1) @ unit_rows(W)[1:],
    "sliced, before scan": lambda W, ids: scanned(index, W[1:] @ MIXER, ids),
    "sliced, in scan": lambda W, ids: scanned(lambda W, i: W[1:][i], W, ids),
    "sliced, in jit": lambda W, ids: jax.jit(index)(jax.jit(lambda W: W[1:])(W), ids),
}


def recurrent(W, ids):
    def step(h, x):
        return jnp.tanh(jnp.concatenate([x, h], -1) @ W), None

    return lax.scan(step, jnp.zeros((3, 4)), hot(ids, len(W) - 4))[0]


def coo(ids, height):
    """Its last entry is a spare place."""
    rows = jnp.repeat(jnp.arange(4), 3).at[-1].set(4)
    indices = jnp.stack([rows, ids.ravel().at[-1].set(height)], 1)
    return jsparse.BCOO((ids.ravel() / 3, indices), shape=(4, height))


def csr(ids, height):
    return jsparse.BCSR(
        (ids.ravel() / 3, ids.ravel(), jnp.array([0, 1, 1, 7, 12])), shape=(4, height)
    )


def compared(ids, height):
    return ids[..., None] == jnp.arange(height)


ONE_HOTS = {
    "compared": lambda n, ids: jnp.array(compared(ids, n), jnp.float32),
    "left boolean": lambda n, ids: compared(ids - 2, n),
    "counted from 1": lambda n, ids: np.arange(1, n + 1) == ids[..., None],
    "classes first": lambda n, ids: hot(ids[0], n, axis=0).T,
    "where": lambda n, ids: jnp.where(compared(ids, n), 2.0, 0.0),
    "not unequal": lambda n, ids: 1.0 - (ids[..., None] != jnp.arange(n)),
    "eye": lambda n, ids: jnp.eye(n)[ids],
    "set in zeros": lambda n, ids: jnp.zeros((4, n)).at[jnp.arange(4), ids[:, 0]].set(1),
    "bags set in zeros": lambda n, ids: jax.vmap(lambda i: jnp.zeros(n).at[i].set(1))(ids),
    "bincount": lambda n, ids: jnp.bincount(ids.ravel(), length=n),
    "added": lambda n, ids: hot(ids, n) + 2 * hot(ids // 2, n),
    "subtracted": lambda n, ids: hot(ids, n) - hot(ids // 2, n),
    "either": lambda n, ids: compared(ids, n) | compared(ids // 2, n),
    "encodings added": lambda n, ids: jnp.add(joh.OneHot(ids[:, 0], n), joh.MultiHot(ids - 1, n)),
    "masked": lambda n, ids: jnp.where((ids > 2)[..., None], hot(ids, n), 0),
    "classes masked": lambda n, ids: hot(ids, n).sum(1) * (jnp.arange(n) > 2),
    "greatest of a bag": lambda n, ids: hot(ids, n).max(1),
    "clipped counts": lambda n, ids: hot(ids, n).sum(1).clip(0, 1),
    "counts of unit norm": lambda n, ids: unit_rows(hot(ids, n).sum(1)),
    "masked by its own entries": lambda n, ids: (
        compared(ids, n) + 1.0 * compared(ids, n) * compared(ids - 3, n).any(-1, keepdims=True)
    ),
    "joined to numbers": lambda n, ids: jnp.hstack([MIXER[:, :2], hot(ids[:, 0], n - 2)]),
    "joined and scaled": lambda n, ids: jnp.hstack([hot(ids[:, 0], 5), hot(ids[:, 1], n - 5)]) / 2,
    "joined batches": lambda n, ids: jnp.concatenate([hot(ids, n), hot(ids // 2, n)])[1:, ::2],
    "flattened": lambda n, ids: hot(ids[:, :2], n // 2).reshape(4, -1),
    "padding cut off": lambda n, ids: hot(ids, n + 1)[..., 1:],
    "BCOO": lambda n, ids: coo(ids, n),
    "BCSR": lambda n, ids: csr(ids, n),
}


def interpolated(grid, ids):
    """A grid of three axes, read between its points."""
    return map_coordinates(grid, list(ids.T / 3.7), order=1, mode="nearest")


def tri_planes(planes, ids):
    x, y, z = ids.T
    return planes[0][x, y % 4] * planes[1, x, z % 4] * jax.nn.softplus(planes)[2, y, z % 4]


def patches(image, ids):
    patch = lambda corner: lax.dynamic_slice(image, (corner[0], corner[1], 0), (2, 3, 2))
    return jax.vmap(patch)(ids)


def cell(ids):
    return ids[:, 0], ids[:, 1] % 5, ids[:, 2] % 4


VOXELS = (N, 5, 4)
CELLS = (0, 1, 2)

GRIDS = {
    "cells": (VOXELS, CELLS, lambda g, ids: g[cell(ids)]),
    "cells with channels": ((*VOXELS, 2), CELLS, lambda g, ids: g[cell(ids)]),
    "one cell": ((*VOXELS, 2), CELLS, lambda g, ids: g[ids[0, 0], ids[0, 1], ids[0, 2]]),
    "a fixed cell": ((*VOXELS, 2), CELLS, lambda g, ids: g[1, 2, 3]),
    "axis by axis": (VOXELS, CELLS, jax.vmap(lambda g, i: g[i[0]][i[1] % 5][i[2] % 4], (None, 0))),
    "more tables than rows": ((N, 3, 2), (0, 1), lambda S, ids: S[ids, ids % 3]),
    "entries": (TABLE, (0, 1), lambda W, ids: W[ids, ids % 4]),
    "raveled": (TABLE, (0, 1), lambda W, ids: W.ravel()[3 * ids]),
    "flattened": ((*VOXELS, 2), CELLS, lambda g, ids: g.reshape(-1, 2)[19 * ids]),
    "map_coordinates": (VOXELS, CELLS, interpolated),
    "channels last": ((*VOXELS, 2), CELLS, jax.vmap(interpolated, (3, None), 1)),
    "channels first": ((2, *VOXELS), (1, 2, 3), jax.vmap(interpolated, (0, None))),
    "channel by channel": (
        (*VOXELS, 2),
        (0, 1, 2, 3),
        lambda g, ids: jnp.stack([interpolated(g[..., channel], ids) for channel in range(2)]),
    ),
    "point by point": (VOXELS, CELLS, jax.vmap(interpolated, (None, 0))),
    "softplus": (VOXELS, CELLS, lambda g, ids: interpolated(jax.nn.softplus(g), ids)),
    "decoded": ((*VOXELS, 4), CELLS, lambda g, ids: unit_rows(g @ MIXER)[cell(ids)]),
    "padded": (VOXELS, CELLS, lambda g, ids: jnp.pad(g, 1, constant_values=0.5)[cell(ids)]),
    "tri-planes": ((3, N, 4, 2), CELLS, tri_planes),
    "hash grid": ((3, N, 2), (0, 1), jax.vmap(lambda W, i: W[i * 7919 % len(W)].sum(0), (0, 1))),
    "patches": ((N, 6, 2), (0, 1), patches),
    "in scan": (VOXELS, CELLS, lambda g, ids: lax.map(lambda i: interpolated(g, i), ids)),
}


def _times_table(spell):
    return lambda W, ids: spell(len(W), ids) @ W


LAYOUTS = {
    **{f"stack, {name}": (STACK, (0, 1), form) for name, form in STACKED.items()},
    "stack of vectors": ((3, N), (0, 1), STACKED["indexed twice"]),
    "stack of stacks": ((2, *STACK), (0, 1, 2), lambda S, ids: S[ids % 2, FEATURES, ids]),
    "ensemble": (STACK, (1,), jax.vmap(index, (0, None))),
    "ensemble of columns": ((3, 4, N), (0, 2), jax.vmap(lambda W, i: W[:, i], (0, 1))),
    **{f"columns, {name}": (COLUMNS, (1,), form) for name, form in ALONG_COLUMNS.items()},
    "columns, BCOO": (COLUMNS, (1,), lambda W, ids: W @ coo(ids, W.shape[1]).T),
    **{name: (TABLE, (0,), form) for name, form in BEFORE_THE_LOOKUP.items()},
    **{f"one-hot, {name}": (TABLE, (0,), _times_table(spell)) for name, spell in ONE_HOTS.items()},
    **{f"grid, {name}": layout for name, layout in GRIDS.items()},
    "one-hot, recurrent": (TABLE, (0,), recurrent),
    "one-hot, summed": (TABLE, (0,), lambda W, ids: (hot(ids, len(W))[..., None] * W).sum(2)),
}

"""What the pickles in `format_1` hold. Commit 533e06e wrote them: never write them again."""

import collections

import jax
import numpy as np

import jaxonehot as joh

Pair = collections.namedtuple("Pair", "alpha delta")


def vector():
    tree = {"a": 1.0, "g": Pair(np.float32([2, 3]), 4.0), "layers": [{"w": 5.0}, {"w": 6.0}]}
    return joh.ComponentArray.from_tree(tree)


def subset():
    return vector()[["layers[1].w", "a", "g.alpha"]]


def named():
    p = vector()
    return {
        "vector": p,
        "subset": subset(),
        "mask": p.mask("g"),
        "batch": p[None],
        "matrix": joh.jacobian(lambda p: p.g * p.a)(p),
    }


def moved():
    """A square batch whose names are not on its last axis."""
    return jax.vmap(lambda scale: scale * vector(), out_axes=1)(np.arange(6.0))


def everything():
    """Values name only the loader. A tree structure names the classes, and a function its file."""
    return {
        "values": named(),
        "flattened": jax.tree.flatten(named()),
        "flattened_moved": jax.tree.flatten(moved()),
        "callables": [joh.ComponentArray, joh.jacobian, joh.hessian, joh.concatenate],
        "device_callables": [joh.scatter, joh.gather, joh.data_parallel, joh.shard_rows],
    }

"""One small output layer, and the meshes to put it on."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.encoding.forms import CLASSES, normal

HIDDEN = np.array(normal(6, 4, seed=1))
TABLE = np.array(normal(CLASSES, 4, seed=2))
BIAS = np.array(normal(CLASSES, seed=3))
IDS = np.int32([3, -1, 6, 1, 3, 0])

either_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)

# The shape of a mesh, the axis that splits the table's rows, and the one that splits the batch.
LAYOUTS = {
    "table": ((4,), "x", None),
    "batch": ((4,), None, "x"),
    "both on one axis": ((4,), "x", "x"),
    "two axes": ((2, 2), "y", "x"),
}


def mesh_of(kind, *shape):
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape))


def put(tree, mesh, axis=None):
    """`tree` with the first axis of each array, or `ShapeDtypeStruct`, split over `axis`."""
    sharding = jax.NamedSharding(mesh, jax.P(axis))

    def place(leaf):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(sharding=sharding)
        return jax.device_put(leaf, sharding)

    return jax.tree.map(place, tree)

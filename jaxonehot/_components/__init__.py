"""One flat vector with names, and a matrix with names on both axes.

Each file imports only from those below it:

    derivatives.py    `jacobian` and `hessian`
    matrix.py         `ComponentMatrix`
    array.py          `ComponentArray`
    storage.py        what pickles, checkpoints and `jax.export` store
    indexing.py       `p[key]` and `p.at[key]`
    trees.py          from a pytree to a flat vector, and back
    base.py           the attributes and operators that the two classes share
    matching.py       lining up another layout, or a labelled array, with ours
    layout.py         `Layout`: the names, and the slices that they stand for
    flat_arrays.py    slicing and packing plain arrays
"""

from jaxonehot._components.array import ComponentArray
from jaxonehot._components.array import concatenate_components as concatenate_components
from jaxonehot._components.derivatives import hessian, jacobian
from jaxonehot._components.matrix import ComponentMatrix
from jaxonehot._components.matrix import require_one_order as require_one_order

__all__ = ["ComponentArray", "ComponentMatrix", "hessian", "jacobian"]

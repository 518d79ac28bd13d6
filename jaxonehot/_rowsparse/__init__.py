"""The sparse gradient type.

- `rowsparse.py` is the type itself.
- `layout.py` says which entries of the dense array an id stands for.
- `representations.py` has the two forms in which it is stored, and computes with them.
- `reductions.py` has `global_norm` and `pmean`, which take trees of gradients.
- `opaque.py` keeps `jax.tree.map` from doing arithmetic on ids, or on an update that was rounded.
"""

from jaxonehot._rowsparse.layout import RowLayout
from jaxonehot._rowsparse.reductions import global_norm, pmean
from jaxonehot._rowsparse.rowsparse import RowSparse, is_row_sparse, todense

__all__ = ["RowLayout", "RowSparse", "global_norm", "is_row_sparse", "pmean", "todense"]

"""The sparse gradient type.

`rowsparse.py` is the type, `layout.py` says what its ids stand for, and `opaque.py` how they are
stored. `arithmetic.py` computes with one gradient, and `reductions.py` with trees of them.
`advice.py` is what a user is told whose code takes a gradient's leaves for its entries.
`sealed.py` keeps such code from changing an update that has been rounded.
"""

from jaxonehot._rowsparse.layout import Layout
from jaxonehot._rowsparse.reductions import global_norm, pmean
from jaxonehot._rowsparse.rowsparse import RowSparse, is_row_sparse, todense

__all__ = ["Layout", "RowSparse", "global_norm", "is_row_sparse", "pmean", "todense"]

"""The sparse gradient type.

`rowsparse.py` is the type, `layout.py` says what its ids stand for, and `forms.py` how it is
stored. `arithmetic.py` computes with one gradient, and `reductions.py` with trees of them.
`opaque.py` keeps code that maps over leaves from changing the ids, and `sealed.py` from changing
an update that has been rounded.
"""

from jaxonehot._rowsparse.layout import RowLayout
from jaxonehot._rowsparse.reductions import global_norm, pmean
from jaxonehot._rowsparse.rowsparse import RowSparse, is_row_sparse, todense

__all__ = ["RowLayout", "RowSparse", "global_norm", "is_row_sparse", "pmean", "todense"]

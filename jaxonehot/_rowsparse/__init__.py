"""The sparse gradient type, and the merging of duplicate rows."""

from jaxonehot._rowsparse.bags import Bags
from jaxonehot._rowsparse.merge import Merged, merge
from jaxonehot._rowsparse.rowsparse import RowSparse, is_row_sparse, todense

__all__ = ["Bags", "Merged", "RowSparse", "is_row_sparse", "merge", "todense"]

"""The sparse gradient type."""

from jaxonehot._rowsparse.rowsparse import RowSparse, is_row_sparse, todense

__all__ = ["RowSparse", "is_row_sparse", "todense"]

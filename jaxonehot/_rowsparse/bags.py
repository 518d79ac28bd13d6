"""Pickles of a `RowSparse` in format 1 name this class, so it must stay importable from here."""

from jaxonehot._kernels import Contribution as Bags

__all__ = ["Bags"]

"""Optimizers that step only the rows that a gradient touches."""

from jaxonehot._optimizers.accumulate import accumulate
from jaxonehot._optimizers.lazy import LazyTransformation, lazy
from jaxonehot._optimizers.rules import ftrl, rowwise_adagrad

__all__ = ["LazyTransformation", "accumulate", "ftrl", "lazy", "rowwise_adagrad"]

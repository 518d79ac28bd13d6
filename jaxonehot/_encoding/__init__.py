"""One-hot and multi-hot inputs, from raw labels to the loss."""

from jaxonehot._encoding.batching import batches
from jaxonehot._encoding.joining import concatenate_encodings as concatenate_encodings
from jaxonehot._encoding.losses import cross_entropy
from jaxonehot._encoding.multihot import MultiHot
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._encoding.pooling import pool

__all__ = ["MultiHot", "OneHot", "batches", "cross_entropy", "pool"]

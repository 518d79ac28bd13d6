"""One-hot and multi-hot inputs, and their products with tables."""

from jaxonehot._encoding.concatenate import concatenate_encodings as concatenate_encodings
from jaxonehot._encoding.multihot import MultiHot
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._encoding.pooling import pool
from jaxonehot._encoding.quantized import quantize

__all__ = ["MultiHot", "OneHot", "pool", "quantize"]

"""One-hot and multi-hot inputs, from raw labels to the loss."""

from jaxonehot._encoding.multihot import MultiHot
from jaxonehot._encoding.onehot import OneHot

__all__ = ["MultiHot", "OneHot"]

"""From raw data on the host to encodings, and from scores back to labels."""

from jaxonehot._labels.batching import batches
from jaxonehot._labels.convert import multihot, onecold, onehot
from jaxonehot._labels.hashing import hash_features
from jaxonehot._labels.vocabulary import Vocabulary

__all__ = ["Vocabulary", "batches", "hash_features", "multihot", "onecold", "onehot"]

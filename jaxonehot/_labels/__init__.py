"""From raw data on the host to encodings, and from scores back to labels.

- `matching.py` says which values are the same label, and finds a label's id.
- `columns.py` reads any container into its distinct labels and an array of codes.
- `vocabulary.py` is `Vocabulary` and its file.
- `encode.py` is `onehot`, `multihot` and `onecold`.
- `hashing.py` is `hash_features`.
- `batching.py` is `batches`.
"""

from jaxonehot._labels.batching import batches
from jaxonehot._labels.encode import multihot, onecold, onehot
from jaxonehot._labels.hashing import hash_features
from jaxonehot._labels.vocabulary import Vocabulary

__all__ = ["Vocabulary", "batches", "hash_features", "multihot", "onecold", "onehot"]

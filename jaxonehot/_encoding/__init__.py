"""One-hot and multi-hot inputs, and their products with tables.

An *encoding* stands for an array of shape `(..., num_classes)`. It stores a *bag* for each example,
which holds *entries*: an id and perhaps a weight. The bags `[[0, 2], [], [1]]` have two forms:

    Padded    ids=[[0, 2], [PAD, PAD], [1, PAD]]
    Flat      ids=[0, 2, 1], rows=[0, 0, 2]

- `bags.py` has the interface of both forms, `Padded` and the products. `flat.py` has `Flat`, and
  `ragged.py` builds one from users' rows or offsets.
- `base.py` has what `onehot.py` and `multihot.py` share. `array_methods.py` computes its indexing,
  reductions and conversions, and `cooccurrence.py` the product of two encodings.
- `pooling.py`, `concatenate.py` and `quantized.py` are `pool`, `concatenate` and `quantize`.
"""

from jaxonehot._encoding.concatenate import concatenate_encodings as concatenate_encodings
from jaxonehot._encoding.multihot import MultiHot
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._encoding.pooling import pool
from jaxonehot._encoding.quantized import quantize

__all__ = ["MultiHot", "OneHot", "pool", "quantize"]

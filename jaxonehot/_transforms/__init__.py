"""`grad` and `sparsify`: rewrites of a function's jaxpr that keep tables out of its cost.

`grad` makes three passes, each a table of rules for the one interpreter:

1. `onehots` turns a product with a one-hot matrix into a lookup. This alone is `sparsify`.
2. `tables` moves casts and scalings from a table to the rows that are looked up.
3. `cotangents` replays JAX's own backward pass, and keeps a scatter-add into zeros as its rows.

A primitive with no rule gets its operands built and runs as it is, so a pass can only lose speed.
"""

from jaxonehot._transforms.api import grad, sparsify, value_and_grad

__all__ = ["grad", "sparsify", "value_and_grad"]

"""`grad` and `sparsify`: rewrites of a function's jaxpr that keep tables out of its cost.

`differentiate.py` runs the passes in this order:

1. `forward/onehots.py` turns a product with a one-hot matrix into a lookup. This alone is
   `sparsify`. Under `sparse=True`, `direct/` also takes other spellings of a one-hot, and moves
   each lookup up to its table.
2. `forward/lookups.py` finds which parameters are looked up, and what else is done with them.
3. `forward/postponing.py` moves elementwise functions from a table to the rows that are read.
4. JAX derives the backward program, and `backward/sparsity.py` finds which of its results are sums
   of rows.
5. `decision.py` chooses the type of each gradient, and reports those that go dense.
6. `backward/replay.py` runs the backward program, and keeps the chosen gradients as rows.

A primitive with no rule gets its operands built and runs as it is, so a pass can only lose speed.
"""

from jaxonehot._transforms.api import grad, sparsify, value_and_grad
from jaxonehot._transforms.decision import DenseGradientWarning

__all__ = ["DenseGradientWarning", "grad", "sparsify", "value_and_grad"]

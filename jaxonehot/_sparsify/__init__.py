"""`grad` and `sparsify`: one rewrite of a function's jaxpr, which keeps tables out of its cost.

    (one_hot(a) + one_hot(b)) @ (A @ B)[1:]     the function as it is written
    pool([a, b], (A @ B)[1:])                   with its one-hots matched
    (A[[a, b] + 1] @ B).sum(-2)                 with the lookup pushed down to its table

The last is the *normal form*: each use of an array is a lookup of it, or needs all of it. The same
rewrite keeps the transpose of a lookup, a scatter into zeros, as a *sum of rows*. So `grad`, in
`api.py`, rewrites the loss, lets JAX differentiate that, and rewrites the backward program too.

Two analyses say what the rewrite is to do:

- `sparsity.py` goes forwards, and finds what is made from a one-hot or is a sum of rows.
- `use_analysis.py` goes backwards, and finds what is only looked up, or else the line that needs
  all of it. `uses.py` has its abstract values, and says which operations look rows up.

`rewrite.py` then runs the program, with these rules:

- `thunks.py` holds an operation back, and `pushdown.py` computes just the entries that are read.
- `one_hot_patterns.py` matches the ways to make a one-hot, with the help of `constants.py`.
  `one_hots.py` follows it to a product, and turns that into a lookup.
- `sums.py` is a sum of rows, and `sum_rules.py` takes one through a linear operation.
- `residuals.py` takes a lazy value out of a loop, a branch or a `shard_map` without building it.
- `custom_rules.py` examines users' own derivative rules, which the rewrite must not break.

`kernel_lookups.py` hands the lookups of the normal form to the kernels. `diagnostics.py` chooses
the type of each gradient, and reports the dense ones.

A primitive with no rule gets its operands built and runs as it is, which can only lose speed.
"""

from jaxonehot._sparsify.api import grad, sparsify, value_and_grad
from jaxonehot._sparsify.diagnostics import DenseGradientWarning

__all__ = ["DenseGradientWarning", "grad", "sparsify", "value_and_grad"]

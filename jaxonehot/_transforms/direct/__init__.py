"""The passes of `sparse=True`, which rewrite a loss until it looks its tables up directly.

    (one_hot(a) + one_hot(b)) @ (A @ B)[1:]     the loss as it is written
    pool([a, b], (A @ B)[1:])                   after `bags.py`
    (A[[a, b] + 1] @ B).sum(-2)                 after `moving.py`

The passes that follow need to know only the last form.

- `choosing.py` finds the leaves that need this, and runs the passes.
- `bags.py` turns a product with a one-hot into a lookup, however that is spelled. `hot.py` is how
  it holds one, `hot_sources.py` finds them, and `hot_rules.py` follows them to the product.
  `known.py` computes constants for these, and `sparse_products.py` serves `BCOO` and `BCSR`.
- `moving.py` holds operations on a table back until a lookup comes. `rows.py` then runs them on
  the rows that are read, by the rules of `row_moves.py`.
- `pending.py` is a value that has been held back, for either pass.
"""

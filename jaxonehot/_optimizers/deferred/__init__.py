"""The dense optimizer's run, at the cost of the rows that each batch touches.

A dense optimizer also steps the rows whose gradient is zero. `deferred` lets those *idle steps* be
owed, and pays them before a row is next read. It knows no optimizer. It reads the row program that
`lazy` would run, and puts a zero gradient into it. For momentum, that leaves

    momentum = 0.9 * old_momentum
    change = -rate * 0.9 * old_momentum

Two idle steps make one of the same form, and so do a thousand:

    momentum = A * old_momentum
    change = B * old_momentum

Such a *span* of steps is a few numbers, which all rows share. Each step is added to the spans as it
happens, with the rate that it really had, so no schedule is ever predicted. A row keeps only a
*stamp*, the time of its last step, and pays by looking up the span from then until now.

- `reading.py` traces the update. `algebra.py` runs its row program on symbols and `scalars.py`.
- `idle.py` makes an `IdleStep` of the result, or refuses the optimizer.
- `spans.py` adds a step to a span, and applies spans to a row.
- `drift.py` is the part of a span that is not linear: Adam's momentum over the root of its moment.
- `ledger.py` keeps a table's stamps and spans, at a cost that no gap and no height changes.
- `growing.py` carries a ledger over to a taller table.
- `paying.py` brings some rows of a table, or all of them, to the present.
- `function.py` traces the function that `catch_up` is given, and `reads.py` finds its rows.
- `stepping.py` is `update`, and `catching_up.py` is `catch_up`. Both work on the `state.py` of an
  `optimizer.py`, and `transformation.py` joins them. `nnx_objects.py` lets `catch_up` take Flax's.
"""

from jaxonehot._optimizers.deferred.transformation import (
    DeferredTransformation,
    deferred,
)

__all__ = ["DeferredTransformation", "deferred"]

"""Optimizers that step only the rows that a gradient touches.

`lazy` knows no optimizer. It traces the optimizer's own dense update at the tables' real shapes,
and reads from that jaxpr what happens to one row. So the state is exactly the optimizer's, and what
cannot be done on rows is found rather than listed. For SGD after clipping by norm:

    the dense update                        where each line goes

    squares = gradient * gradient           the program of a statistic
    total = reduce_sum(squares)             a statistic: it needs only the touched rows
    scale = -0.1 / max(sqrt(total), 1)      the prelude: it has no rows, and runs as it is
    change = gradient * scale               the row program, to which `scale` is a shared value
    new_table = table + change              a write, which adds `change` to the touched rows

Start with `lazy.py`, which makes a plan and then runs it.

Making the plan computes nothing:

- `tracing.py` traces the dense update, and finds the input that each of its outputs replaces.
- `views.py` rewrites an update that slices or flattens its tables, so that they keep their rows.
- `row_steps.py` says what one equation does to one row, along any number of index axes.
- `row_axes.py` follows those axes to find the values that are rows of each table, or refuses.
- `planner.py` turns the update into a plan: the prelude, and a row program for each table.
- `cache.py` keeps plans and row programs, so that each is made once.

Running it:

- `plan.py` has the `UpdatePlan`, and evaluates it. The kernel `update_rows` steps the rows.
- `checks.py` checks the arguments, `precision.py` chooses the dtypes, and `rounding.py` rounds
  16-bit results at random.
- `trees.py` has the helpers for trees of gradients, for Equinox models and for sharded state.

Building on it:

- `transformation.py` has what a user holds, and the `Optimizer` that wrappers build on.
- `accumulate.py` is such a wrapper. `rules.py` has `rowwise_adagrad` and `ftrl`.
"""

from jaxonehot._optimizers.accumulate import accumulate
from jaxonehot._optimizers.lazy import lazy
from jaxonehot._optimizers.rules import ftrl, rowwise_adagrad
from jaxonehot._optimizers.transformation import LazyTransformation

__all__ = ["LazyTransformation", "accumulate", "ftrl", "lazy", "rowwise_adagrad"]

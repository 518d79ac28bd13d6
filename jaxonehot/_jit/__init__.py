"""`jit`: an unchanged dense step, run at the cost of its batch.

The step's jaxpr is cut at each table's gradient, which JAX makes by scattering rows into zeros:

    before   the loss and its backward pass       rewritten by `_sparsify/`, to a `RowSparse`
    update   all that is as tall as the table     read into a row program by `_optimizers/`
    after    the other leaves' steps, metrics     rewritten too, since it may read the new table

Under momentum or decay, the update also moves the rows that the batch does not touch. Those *idle
steps* are put off. A row keeps the time of its last update, and *catches up* when it is read.

What a user sees:

- `api.py` has `jit`, and `arguments.py` takes a call's arguments and results apart.
- `program.py` traces the function for one kind of call, compiles it, and runs it.
- `deferred_table.py` is what a step returns in place of an array with pending steps.
- `explain.py` says what goes by rows, and `upgrade.py` opens the runs that version 0.1 stored.

Cutting a step, and running its stages:

- `stages.py` finds the tables and their gradients, and cuts the program there.
- `step.py` chooses which tables go by rows, and runs the three stages.
- `reading.py` runs the first and the last, and `update.py` the second. In `loops.py` the second is
  a loop of such steps.
- `storage.py` makes the update's row programs catch up first, and round last.

Putting idle steps off:

- `idle_steps.py` reads the idle step from an update, which `symbolic.py` runs on a zero gradient.
- `counters.py` finds the step counts, on which Adam's bias correction depends.
- `transitions.py` composes many idle steps into one, and `step_history.py` keeps such a transition
  from each past time until now.
- `pending.py` brings rows up to date from that history.
"""

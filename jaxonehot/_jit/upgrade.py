"""Opening what `deferred` stored in version 0.1.0.

That wrapper left idle rows behind in plain arrays, and kept their pending steps in its state.
With all that could lie around it, a state was

    RoundingState(
        inner_state=AccumulateState(
            inner_opt_state=DeferredState(inner_state=..., stamps=..., clocks=..., histories=...),
            ...
        ),
        ...
    )

The last three of a `DeferredState` are trees like the parameters, whose leaves make up a
`_SavedHistory`. A *stamp* is the time of a row's last update. The history holds the numbers of each
step that was taken, but not which arrays they act on. That is read from the optimizer, and
checked against the signature in the clock.

A checkpoint that is restored with no target has mappings for all of these classes. So each leaf is
found by the names along its path.
"""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath, keystr

from jaxonehot._core.models import split
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._core.trees import is_tracer
from jaxonehot._jit import step_history, transitions
from jaxonehot._jit.idle_steps import THE_TABLE, IdleStep, IdleStepReader, idle_step_of, scalars_in
from jaxonehot._jit.transitions import TABLE, TransitionLayout
from jaxonehot._kernels.rounding import rounded_at_random
from jaxonehot._optimizers import rounding
from jaxonehot._optimizers.lazy import optimizer_of
from jaxonehot._optimizers.plan import TablePlan, UpdatePlan
from jaxonehot._optimizers.planner import read_update
from jaxonehot._optimizers.precision import Precision, is_narrow
from jaxonehot._optimizers.rounding import RoundingState, Seed
from jaxonehot._optimizers.row_steps import Refusal
from jaxonehot._optimizers.tracing import (
    Arguments,
    DenseOptimizer,
    SparseInput,
    TracedUpdate,
    trace_update,
)
from jaxonehot._optimizers.transformation import Optimizer
from jaxonehot._optimizers.trees import Tree, arrays_by_path, leaf_name, replaced, result_types
from jaxonehot._rowsparse import RowSparse

Names = tuple[str, ...]
"""A path to a leaf, as any checkpoint has it."""

Leaves = dict[Names, Any]

_HISTORY_FIELDS = ("stamps", "clocks", "histories")


def upgrade_deferred(
    tx: optax.GradientTransformation,
    params: Any,
    state: Any,
    *,
    extra_args: Mapping[str, Any] | None = None,
) -> tuple[Any, Any]:
    """The current parameters and `tx`'s own state, from a run that version 0.1's `deferred` stored.

    Rows of that run's arrays may be many steps behind. Here they take those steps, so that the
    results are the dense run's, and go on under `jit` or `jax.jit`. The arguments stay as they are.

    To go on with the run, drop `deferred` and `catch_up` from the step, write `jax.grad` for
    `jaxonehot.grad`, and put the step under `jaxonehot.jit`.

    A run with `stochastic_rounding` rounds those steps at random too. Its key stays in the state
    only if `tx` has one, as `lazy(adam, stochastic_rounding=key)` does.

    Args:
        tx: The optimizer without that wrapper: `adam` for what was `deferred(adam)`, and
            `accumulate(adam, 2)` for `accumulate(deferred(adam), 2)`. A round that had begun
            goes on.
        params: The parameters that were stored with `state`, in the tree or the model that is
            to be trained.
        state: As unpickled, or as Orbax or `flax.serialization` restore it with no target.
        extra_args: An example of each keyword that `tx.update` needs, such as `{"value": 0.0}`.

    Raises:
        ValueError: If `state` was stored by another optimizer, or with other parameters.

    >>> stored = {"inner_state": [{"trace": np.ones(3)}], "stamps": 0, "clocks": 0, "histories": 0}
    >>> params, state = joh.upgrade_deferred(optax.sgd(0.1, 0.9), jnp.zeros(3), stored)
    >>> state[0].trace.tolist()
    [1.0, 1.0, 1.0]
    """
    optimizer = optimizer_of(tx)
    stored = _unwrapped(_by_names(state))
    model = split(params)
    trained = _trained(model.state, stored)
    pending = _pending_histories(trained, stored)
    own_state = _own_state(optimizer, trained, stored)

    dense_state = own_state.inner_opt_state if stored.accumulates else own_state
    steps = _idle_steps(optimizer.rule, trained, dense_state, pending, extra_args or {})
    seed = None if stored.rounding is None else rounding.seed_of_step(stored.rounding)
    tables, state_arrays = arrays_by_path(trained), arrays_by_path(dense_state)
    state_paths = list(state_arrays)
    new_tables = {}
    for path, step in steps.items():
        paths = [state_paths[position] for position in step.state_leaves]
        old = [tables[path], *(state_arrays[each] for each in paths)]
        # This is the seed that `catch_up` had, so that a run rounds as it would have.
        number = zlib.crc32(keystr(path).encode()) // 2
        its_seed = None if seed is None else rounding.split_seed(seed, number)
        new_tables[path], *new = _caught_up(step.layout, old, pending[path], its_seed)
        state_arrays.update(zip(paths, new, strict=True))

    dense_state = replaced(dense_state, state_arrays)
    if stored.accumulates:
        own_state = own_state._replace(inner_opt_state=dense_state)
    else:
        own_state = dense_state
    if optimizer.key is not None:
        around = stored.rounding or RoundingState.start(None, optimizer.key)
        own_state = around._replace(inner_state=own_state)
    return model.merge(replaced(model.state, new_tables)), own_state


class _SavedHistory(NamedTuple):
    """One leaf's share of the state. A leaf that defers nothing has three scalars."""

    stamps: Array
    """For each row, the time up to which it has been stepped. It has the table's index axes."""
    clock: Array
    """The fields of a `_Clock`."""
    history: Array
    """Entries as in `step_history.py`, but with room for the transitions of any optimizer."""

    @property
    def period(self) -> int:
        return step_history.period_for(self.stamps.size)

    @property
    def has_room(self) -> bool:
        """Whether the history has the shape that goes with this many stamps."""
        levels = step_history.levels_for(self.period, open_blocks=1)
        return self.history.shape == (levels[-1].end, 1 + transitions.WIDTH)

    def is_known_to_be_foreign(self, layout: TransitionLayout) -> bool:
        if is_tracer(self.clock):
            return False
        clock = _Clock(*self.clock.tolist())
        return (clock.signature, clock.height) != (_signature(layout), self.stamps.size)


class _Clock(NamedTuple):
    """The numbers of a history that all its rows share."""

    now: Any
    has_pending_steps: Any
    """Whether any row may have a pending step."""
    signature: Any
    """The `_signature` of the transitions' layout, or 0 if there has been no idle step."""
    open_blocks: Any
    cursor: Any
    height: Any


def _signature(layout: TransitionLayout) -> int:
    """A positive number for what gives the history its meaning."""
    numbers = [
        step_history.open_blocks(layout),
        *(number for place in layout.places for number in place),
    ]
    if layout.adam is not None:
        numbers += [layout.adam.momentum, layout.adam.second_moment, layout.adam.sampling.samples]
    return 1 + zlib.crc32(" ".join(map(str, numbers)).encode()) // 4


class _SortedLeaves(NamedTuple):
    """The leaves of a stored state, sorted by their owners."""

    own: Leaves
    """Those that the optimizer keeps without `deferred`, and without a key."""
    history_fields: list[Leaves]
    """One tree for each field of a `_SavedHistory`."""
    rounding: RoundingState | None
    """It has no inner state."""
    accumulates: bool


def _names(path: KeyPath) -> Names:
    """A field is a key of that name, and an NNX variable may have been stored as its value."""
    names = [keystr((key,), simple=True) for key in path]
    while names[-1:] == ["value"]:
        names.pop()
    return tuple(names)


def _by_names(tree: Tree) -> Leaves:
    return {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _under(leaves: Leaves, name: str) -> Leaves:
    return {names[1:]: leaf for names, leaf in leaves.items() if names[:1] == (name,)}


def _unwrapped(leaves: Leaves) -> _SortedLeaves:
    around = None
    if ("rounding_key",) in leaves:
        key, step = leaves[("rounding_key",)], leaves[("rounding_step",)]
        around = RoundingState(None, jnp.asarray(key, jnp.uint32), jnp.asarray(step, jnp.uint32))
        leaves = _under(leaves, "inner_state")

    accumulates = ("mini_step",) in leaves
    own: Leaves = {}
    start: Names = ()
    if accumulates:
        start = ("inner_opt_state",)
        own = {names: leaf for names, leaf in leaves.items() if names[:1] != start}
        leaves = _under(leaves, *start)

    fields = [_under(leaves, field) for field in _HISTORY_FIELDS]
    if not (fields[0] and fields[0].keys() == fields[1].keys() == fields[2].keys()):
        raise ValueError(
            "upgrade_deferred got a state with no stamps, clocks and histories, which deferred "
            "did not make. Pass the optimizer's state alone, and not the whole checkpoint. The "
            "state of a dense or a lazy run needs no upgrade: give it to the step as it is."
        )
    own |= {(*start, *names): leaf for names, leaf in _under(leaves, "inner_state").items()}
    return _SortedLeaves(own, fields, around, accumulates)


def _refuse_optimizer(misfit: str) -> NoReturn:
    raise ValueError(
        f"This state was stored by another optimizer: {misfit}. Pass the optimizer that deferred "
        "wrapped, with the same rules, and inside accumulate if it was. Change it afterwards."
    )


def _refuse_parameters(misfit: str) -> NoReturn:
    raise ValueError(
        f"This state was stored with other parameters: {misfit}. Pass those of the same "
        "checkpoint, at their stored sizes. Grow them afterwards."
    )


def _as_text(names: Names) -> str:
    return "/".join(names) or "the table"


def _trained(params: Tree, stored: _SortedLeaves) -> Tree:
    """`params`, with None for each leaf that the optimizer was not given."""
    stamps = stored.history_fields[0]
    if missing := sorted(stamps.keys() - _by_names(params).keys()):
        _refuse_parameters(f"it has stamps for {_as_text(missing[0])}, which they lack")
    return jax.tree.map_with_path(lambda path, x: x if _names(path) in stamps else None, params)


def _pending_histories(trained: Tree, stored: _SortedLeaves) -> dict[KeyPath, _SavedHistory]:
    """The histories of the tables that may have pending steps."""
    pending = {}
    for path, table in arrays_by_path(trained).items():
        saved = _SavedHistory(*(field[_names(path)] for field in stored.history_fields))
        if np.ndim(saved.clock) > 1:
            raise ValueError(
                f"The state of {leaf_name(path)} is of several runs, as jax.vmap makes it. Upgrade "
                "run i by itself, from jax.tree.map(lambda x: x[i], (params, state))."
            )
        if np.ndim(saved.clock) == 0:
            continue
        if saved.stamps.shape != table.shape[: saved.stamps.ndim]:
            shapes = f"{table.shape}, but its stamps have the shape {saved.stamps.shape}"
            _refuse_parameters(f"{leaf_name(path)} has the shape {shapes}")
        if not saved.has_room:
            _refuse_parameters(f"the history of {leaf_name(path)} is of another height")
        if _Clock(*saved.clock).has_pending_steps:
            # Unlike the stamps these are small, and from the host they can join any devices.
            pending[path] = _SavedHistory(saved.stamps, *jax.device_get(saved[1:]))
    return pending


def _own_state(optimizer: Optimizer, trained: Tree, stored: _SortedLeaves) -> Tree:
    """The stored arrays, in the classes of the state that `optimizer` makes."""
    fresh = result_types(lambda params: optimizer.init(params, None), trained)
    expected = _by_names(fresh)
    for names, leaf in expected.items():
        if names not in stored.own:
            _refuse_optimizer(f"it lacks {_as_text(names)}, which this one keeps")
        # What `init` learns from gradients, such as the room of `accumulate`, only adds axes.
        shape = np.shape(stored.own[names])
        if shape[: np.ndim(leaf)] != np.shape(leaf):
            _refuse_parameters(f"{_as_text(names)} has the shape {shape}, and not {leaf.shape}")
    if surplus := sorted(stored.own.keys() - expected.keys()):
        _refuse_optimizer(f"it holds {_as_text(surplus[0])}, which this one does not keep")
    return jax.tree.map_with_path(lambda path, _: stored.own[_names(path)], fresh)


def _idle_steps(
    rule: DenseOptimizer,
    trained: Tree,
    state: Tree,
    pending: Mapping[KeyPath, _SavedHistory],
    extra_args: Mapping[str, Any],
) -> dict[KeyPath, IdleStep]:
    """What a zero gradient does to a row of each table with pending steps."""
    if not pending:
        return {}

    def gradient(path: KeyPath, leaf: Any) -> Any:
        shape, dtype = jnp.shape(leaf), jnp.result_type(leaf)
        if path in pending:
            return RowSparse._of([], shape, dtype, axes=tuple(range(pending[path].stamps.ndim)))
        return jax.ShapeDtypeStruct(shape, dtype)

    # A Python float would be read as a constant of the optimizer, and 0.0 as no step at all.
    extra = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, dict(extra_args))
    params = split(trained).parameters
    grads = jax.tree.map_with_path(gradient, params)
    state, params = result_types(lambda *trees: trees, state, params)
    arguments = Arguments(grads, state, params, extra)
    precision = Precision(arguments)
    update = lambda arguments: precision.update(rule, precision.widen(arguments))
    try:
        traced = trace_update(update, precision.widen_gradients(arguments), applies=False)
    except TypeError as error:
        raise TypeError(
            f"upgrade_deferred could not trace the optimizer's update with the keywords "
            f"{list(extra)}: {error} If it needs others, give an example of each, as in "
            'extra_args={"value": 0.0}.'
        ) from error

    try:
        plan = read_update(traced)
        steps = {
            path: _idle_step(traced, arguments, plan, table, sparse_input)
            for path, table, sparse_input in zip(
                pending, plan.tables, traced.sparse_inputs, strict=True
            )
        }
    except Refusal:
        _refuse_optimizer("its rows have pending steps, and deferred would have refused this one")
    for path, step in steps.items():
        if pending[path].is_known_to_be_foreign(step.layout):
            _refuse_optimizer(
                f"{leaf_name(path)} has pending steps of another form than this one takes"
            )
    return steps


def _idle_step(
    traced: TracedUpdate,
    arguments: Arguments,
    plan: UpdatePlan,
    table: TablePlan,
    sparse_input: SparseInput,
) -> IdleStep:
    state = list(arrays_by_path(arguments.state).items())
    inputs = plan.prelude.invars
    state_inputs = inputs[len(arrays_by_path(arguments.grads)) :][: len(state)]
    variables = {var: position for position, var in enumerate(state_inputs)}
    assert sparse_input.table is not None
    variables[inputs[sparse_input.table]] = THE_TABLE
    reader = IdleStepReader(sparse_input.name, state, traced.inputs[sparse_input.gradient].shape)
    return idle_step_of(plan, table, scalars_in(plan), variables, reader)


@functools.partial(jax.jit, static_argnums=0)
def _caught_up(
    layout: TransitionLayout, old: Sequence[Array], saved: _SavedHistory, seed: Seed | None
) -> list[Array]:
    """A table and the arrays of its state, with each row brought from its stamp to the present."""

    def run(old: Sequence[Array], saved: _SavedHistory, seed: Seed | None) -> list[Array]:
        wide = dict(enumerate(array.astype(saved.history.dtype) for array in old))
        now = _Clock(*saved.clock).now.astype(jnp.int32)
        new = step_history.applied_since(
            saved.history, layout, saved.period, now, saved.stamps, wide
        )
        if TABLE in new:
            new[TABLE] += wide[TABLE]

        arrays = list(old)
        for variable, array in new.items():
            dtype = old[variable].dtype
            if seed is not None and is_narrow(old[variable]):
                its_seed = rounding.split_seed(seed, variable)
                arrays[variable] = rounded_at_random(array, dtype, its_seed, saved.stamps.ndim)
            else:
                arrays[variable] = array.astype(dtype)
        return arrays

    out_specs = lambda: [jax.P(*spec_of(array)) for array in old]
    return partitioned(run, old, saved, seed, out_specs=out_specs)

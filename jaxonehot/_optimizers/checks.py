"""The errors and warnings of `lazy` about its arguments, and about rules that accumulate.

A rule that cannot run on rows at all is refused elsewhere, in `row_axes.py`.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Var
from jax.tree_util import KeyPath, keystr

from jaxonehot._jaxpr.call_stack import stacklevel_of_caller
from jaxonehot._jaxpr.compat import Eqn, Program, is_mesh_mismatch
from jaxonehot._jaxpr.interpreter import variables
from jaxonehot._optimizers.plan import TablePlan, UpdatePlan, is_of_cells
from jaxonehot._optimizers.row_axes import Fill, fill_after, fills_of, what_a_row_is
from jaxonehot._optimizers.tracing import SparseInput
from jaxonehot._optimizers.trees import (
    Tree,
    UpdateFunction,
    arrays_by_path,
    is_none_or_row_sparse,
    leaf_name,
    parameter_of,
    result_types,
    sparse_by_path,
)

_USE_ACCUMULATE = "Use jaxonehot.accumulate(tx, every), outside any other wrapper."

_GO_DENSE = "Ask grad for dense gradients, with sparse=False."

_POSTPONERS = {
    "MultiStepsState": ("optax.MultiSteps", _USE_ACCUMULATE),
    "ApplyEvery": ("optax.apply_every", _USE_ACCUMULATE),
    "AccumulateState": ("an accumulate that is inside it", _USE_ACCUMULATE),
    "SAMState": ("optax.contrib.sam", _GO_DENSE),
}
"""Wrappers that treat each row alone, but save a row's change for a later step. A jaxpr does not
always show that, so they are known by the names of their states."""

_MANY_ELEMENTS = 2**22


def check_sparse_gradients(grads: Tree, params: Tree) -> None:
    """Raise unless each sparse gradient is one gradient of its table."""
    tables = arrays_by_path(params)
    for path, grad in sparse_by_path(grads).items():
        if grad._batch:
            raise ValueError(
                f"This RowSparse is a batch of gradients, of shape {grad.shape}. "
                "Take the mean inside the loss, or put the update under the same jax.vmap."
            )
        if path in tables and tables[path].shape != grad.shape:
            raise ValueError(
                f"The gradient of {leaf_name(path)} has shape {grad.shape}, but the parameter has "
                f"shape {tables[path].shape}. Pass the parameters that it was taken at."
            )


def warn_of_dense_table(grads: Tree) -> None:
    """No gradient is sparse. If one is large, it is probably a table's, made by `jax.grad`."""
    for path, grad in arrays_by_path(grads).items():
        if math.prod(grad.shape) >= _MANY_ELEMENTS:
            warnings.warn(
                f"No gradient is a RowSparse, so this step sweeps all of {leaf_name(path)}, of "
                f"shape {grad.shape}. Take gradients with jaxonehot.grad rather than jax.grad; its "
                "sparse=True says what makes a table dense. If a library takes the gradient for "
                "you, or no leaf is a table, lazy saves nothing: use the optimizer without it.",
                stacklevel=2,
            )
            return


@contextlib.contextmanager
def explaining_closed_over_arrays() -> Iterator[None]:
    """Explain JAX's error for an array on an Explicit mesh that the update closes over.

    The update is traced with Auto axes, to which only its arguments can be converted.
    """
    try:
        yield
    except ValueError as error:
        if not is_mesh_mismatch(error):
            raise
        raise ValueError(
            "The optimizer closes over an array that is on an Explicit mesh, such as a traced "
            "learning rate, and jaxonehot.lazy cannot read it there. Put it in the state, as in "
            "jaxonehot.lazy(optax.inject_hyperparams(optax.sgd)(rate)), or use a Python number "
            "or a NumPy array."
        ) from error


def check_state_suits_rows(grads: Tree, state: Tree) -> None:
    """Raise for the faults that the jaxpr of an update does not always show."""
    _check_no_step_is_postponed(grads, state)
    _check_no_table_is_a_row(grads, state)


def _parts_named(state: Tree, names: Collection[str]) -> list[Tree]:
    is_named = lambda node: type(node).__name__ in names
    return list(filter(is_named, jax.tree.leaves(state, is_leaf=is_named)))


def _check_no_table_is_a_row(grads: Tree, state: Tree) -> None:
    """Raise if `rowwise_adagrad` has one number for each table of a stack, or slab of a grid."""
    gradients = sparse_by_path(grads)
    for part in _parts_named(state, ["RowwiseAdagradState"]):
        for state_path, squares in arrays_by_path(part.sum_of_squares).items():
            path = parameter_of(state_path, squares, gradients)
            if path is None or is_of_cells(gradients[path]._layout):
                continue
            layout = gradients[path]._layout.leading
            if squares.ndim < len(layout.axes):
                raise ValueError(
                    f"lazy cannot run rowwise_adagrad on the touched rows of {leaf_name(path)} "
                    f"alone: its state has the shape {squares.shape}. "
                    f"{what_a_row_is(leaf_name(path), layout)} Make the state with "
                    "tx.init(params, grads), where grads may come from jax.eval_shape."
                )


def _check_no_step_is_postponed(grads: Tree, state: Tree) -> None:
    """Raise if a wrapper would keep a touched row's change for a step that may not touch it."""
    for wrapper in _parts_named(state, _POSTPONERS):
        state_paths = arrays_by_path(wrapper)
        for path in sparse_by_path(grads):
            if any(_ends_with(state_path, path) for state_path in state_paths):
                name, advice = _POSTPONERS[type(wrapper).__name__]
                raise ValueError(
                    f"lazy cannot run {name} on the touched rows of {leaf_name(path)} alone: it "
                    f"saves a row's change for a later step, which may not touch it. {advice} "
                    "If this optimizer has no such part, its state was made by another one."
                )


def _ends_with(path: KeyPath, ending: KeyPath) -> bool:
    return path[len(path) - len(ending) :] == ending


def warn_if_gradients_are_saved(plan: UpdatePlan, sparse_inputs: Sequence[SparseInput]) -> None:
    """Warn of a user's own accumulator, which no name gives away. It looks like this:

        total = total + gradient
        update = where(is_due, total, 0)
        total = where(is_due, 0, total)

    Each boolean that all rows share is tried as false and as true. In one case the gradient goes
    into some state and not into the step, and in another that state is cleared. Momentum, which
    also keeps gradients, does neither. Since this is only a sign, it raises no error.
    """
    makers = {var: eqn for eqn in plan.prelude.eqns for var in eqn.outvars}
    for table, given in zip(plan.tables, sparse_inputs, strict=True):
        parameter = None if given.table is None else plan.prelude.invars[given.table]
        if _saves_gradients(table, parameter, _cases(table, makers)):
            warnings.warn(
                f"This optimizer seems to save the gradients of {given.name} for a later step. "
                "Under lazy, that step changes only the rows that it touches itself, so the "
                f"gradients of the other rows come late or are lost. {_USE_ACCUMULATE}",
                stacklevel=stacklevel_of_caller(),
            )


def _cases(table: TablePlan, makers: Mapping[Var, Eqn]) -> list[dict[Var, Fill]]:
    """For each value of each boolean, the shared operands of the row program that it decides."""
    operands = table.program.jaxpr.invars[2 + len(table.program.reads) :]
    cases: dict[tuple[Var, bool], dict[Var, Fill]] = {}
    for operand, shared in zip(operands, table.shared, strict=True):
        # An operand may be a few equations away from its boolean, as `1.0 - is_due` is.
        chain = [shared]
        while chain[-1] in makers and len(sources := variables(makers[chain[-1]].invars)) == 1:
            chain += sources
        while chain and not _is_one_boolean(chain[-1]):
            chain.pop()
        if not chain:
            continue
        boolean, *derived = reversed(chain)
        for value in False, True:
            fills: dict[Var, Fill] = {boolean: np.array(value)}
            for var in derived:
                fills[var] = fill_after(makers[var], fills)
            cases.setdefault((boolean, value), {})[operand] = fills[shared]
    return list(cases.values())


def _is_one_boolean(var: Var) -> bool:
    aval: Any = var.aval
    return aval.dtype == bool and aval.size == 1


def _saves_gradients(
    table: TablePlan, parameter: Var | None, cases: Sequence[Mapping[Var, Fill]]
) -> bool:
    """Whether some state takes the gradient in a case with no step, and is cleared in a case."""
    program = table.program
    _, gradient, *operands = program.jaxpr.invars
    olds = dict(zip(program.reads, operands, strict=False))
    news = dict(zip(program.writes, program.jaxpr.outvars, strict=False))
    # The step is the result of the program, or else what it writes to the parameter.
    steps = list(program.jaxpr.outvars[len(news) :])
    steps += [new for write, new in news.items() if table.sources[write.table].var is parameter]

    saving, cleared = set(), set()
    for case in cases:
        inputs_of = _dependencies(program.jaxpr, case)
        is_held_back = not any(gradient in inputs_of(step) for step in steps)
        for write, new in news.items():
            if write.table not in olds:
                continue
            if olds[write.table] not in inputs_of(new):
                cleared.add(write)
            elif is_held_back and gradient in inputs_of(new):
                saving.add(write)
    return bool(saving & cleared)


def _dependencies(program: Program, known: Mapping[Var, Fill]) -> Callable[[Any], set[Var]]:
    """A function from a value to the inputs that it still depends on, once some are `known`."""
    fills = dict(known)
    inputs = {var: {var} for var in program.invars}

    def inputs_of(atom: Any) -> set[Var]:
        return set() if isinstance(atom, Literal) else inputs.get(atom, set())

    for eqn in program.eqns:
        fill = fill_after(eqn, fills)
        which = fills_of(eqn, fills)[0] if eqn.primitive.name == "select_n" else None
        operands = eqn.invars if which is None else [eqn.invars[1 + int(which)]]
        for var in eqn.outvars:
            fills[var] = fill
            if fill is None:
                inputs[var] = set().union(*map(inputs_of, operands))
    return inputs_of


# Finding out that a state belongs to another optimizer, or to other parameters.

ShapesByPath = Mapping[str, tuple[int, ...]]
"""The shape of each leaf of a tree, by its path."""

_FAILURES = (AttributeError, LookupError, TypeError, ValueError)
"""What a rule raises on meeting state that it did not make."""


class _Misfits(NamedTuple):
    """How a state differs from the one that `init` makes, in words."""

    wrong: list[str]
    """Leaves that are missing, or have another shape."""
    surplus: list[str]
    untrained: list[str]
    """Leaves that are kept for a parameter with no gradient. Some rules accept those."""


def with_state_checked(update: UpdateFunction, init: Callable[[Tree], Tree]) -> UpdateFunction:
    """`update`, raising an error that names the cause if its state does not fit.

    Given the state of another optimizer or of other parameters, Optax fails deep inside a rule, or
    broadcasts that state, or returns some of it unchanged. After any of these signs, the state is
    compared with the one that `init` makes. Without a sign it is not, since a state that was made
    by hand may differ from that one and still be right.
    """

    def checked(grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        try:
            updates, new_state = update(grads, state, params, **extra)
        except _FAILURES as error:
            wrong, surplus, untrained = _misfits(init, grads, state, params)
            if causes := wrong or surplus or untrained:
                raise state_error(causes[0]) from error
            raise

        is_reshaped = _shapes(new_state) != _shapes(state) or _is_broadcast(updates, grads)
        if is_reshaped or _returns_an_array_unchanged(state, new_state):
            wrong, surplus, _ = _misfits(init, grads, state, params)
            if is_reshaped and wrong:
                raise state_error(wrong[0])
            if surplus:
                raise state_error(surplus[0])
        return updates, new_state

    return checked


def state_error(misfit: str) -> ValueError:
    return ValueError(
        f"This state does not fit the optimizer or its parameters: {misfit}. Pass the state that "
        "this optimizer made for these parameters, or start afresh with tx.init(params)."
    )


def _shapes(tree: Tree) -> ShapesByPath:
    leaves = jax.tree.leaves_with_path(tree)
    return {keystr(path): getattr(leaf, "shape", ()) for path, leaf in leaves}


def _is_broadcast(updates: Tree, grads: Tree) -> bool:
    gradients = arrays_by_path(grads)
    return any(
        path in gradients and update.shape != gradients[path].shape
        for path, update in arrays_by_path(updates).items()
    )


def _returns_an_array_unchanged(state: Tree, new_state: Tree) -> bool:
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True)
    return any(new is old and getattr(old, "ndim", 0) > 0 for old, new in pairs)


def _misfits(init: Callable[[Tree], Tree], grads: Tree, state: Tree, params: Tree) -> _Misfits:
    misfits = _Misfits([], [], [])
    try:
        expected = _shapes(result_types(init, grads if params is None else params))
    except _FAILURES:
        return misfits  # There is nothing to compare with.
    found = _shapes(state)
    leaves = jax.tree.leaves_with_path(grads, is_none_or_row_sparse)
    untrained_paths = [keystr(path) for path, grad in leaves if grad is None]

    for path in {**expected, **found}:
        if any(untrained in path for untrained in untrained_paths):
            if path in found:
                misfits.untrained.append(f"it holds state{path}, for a leaf whose gradient is None")
        elif path not in expected:
            misfits.surplus.append(f"it holds state{path}, which this optimizer does not keep")
        elif path not in found:
            misfits.wrong.append(f"it lacks state{path}, which this optimizer keeps")
        elif found[path] != expected[path]:
            shapes = f"{found[path]}, but they need {expected[path]}"
            misfits.wrong.append(f"state{path} has shape {shapes}")
    return misfits

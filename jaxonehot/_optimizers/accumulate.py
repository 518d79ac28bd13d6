"""`accumulate`: gradient accumulation whose memory follows the ids.

A *round* is the `every` calls that make one step. With `every=2`, the state of one table goes:

    gradient's ids    state.ids                  the inner optimizer gets
    [7, 3, 7]         [[7, 3, -], [-, -, -]]     no row, and is told that no step is due
    [3, 5]            [[7, 3, -], [3, 5, -]]     the rows of 7, 3, 3 and 5; the ids are then cleared

Every call runs the same program, since a `cond` around the inner step would copy the table.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from jaxonehot._core.arrays import on_devices_of, padded, wide_dtype
from jaxonehot._core.ids import PAD, id_dtype, is_class, past_the_end, static_count
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._core.trees import is_array, is_tracer
from jaxonehot._kernels import IndexedSlices, merge
from jaxonehot._optimizers import checks
from jaxonehot._optimizers.checks import state_error
from jaxonehot._optimizers.lazy import optimizer_of
from jaxonehot._optimizers.plan import in_layout, is_of_cells
from jaxonehot._optimizers.precision import float_dtypes, widest
from jaxonehot._optimizers.transformation import LazyTransformation, Optimizer, StepRequest
from jaxonehot._optimizers.trees import (
    Tree,
    arrays_by_path,
    is_none_or_row_sparse,
    leaf_name,
    map_to_many,
    replaced,
    sparse_by_path,
)
from jaxonehot._rowsparse import RowLayout, RowSparse

Gradient = Array | RowSparse


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Its last three fields are trees like the parameters, whose leaves are scalars until needed.
    """

    mini_step: Array
    gradient_step: Array
    inner_opt_state: Tree
    totals: Tree
    """The sum of the dense gradients since the last step."""
    ids: Tree
    """Of shape `(every, capacity)`: each micro-batch's distinct ids, filled up with `PAD`. For a
    stack, one more axis holds the place along each of its index axes."""
    rows: Tree
    """The row of each of `ids`."""


class Accumulator(NamedTuple):
    """One leaf's gradients since the last step: its `totals`, `ids` and `rows` in the state."""

    total: Array
    ids: Array
    rows: Array

    @property
    def has_rows(self) -> bool:
        return self.ids.ndim > 0


def accumulate(
    tx: optax.GradientTransformation, every: int, *, use_grad_mean: bool = True
) -> LazyTransformation:
    """One lazy step of `tx` on the mean of `every` gradients, as `optax.MultiSteps`.

    The calls in between change no parameter. Batches may differ in size: the state grows to hold
    `every` times the largest. So its shapes change at the first call and at any larger batch.
    `jax.jit` then compiles again, and may warn once that the outgrown buffers could not be reused.

    Args:
        tx: A plain or a lazy optimizer.
        every: How many gradients make one step.
        use_grad_mean: Whether to step on their mean, or else on their sum.

    Raises:
        ValueError: From an update, if the state was made with another `every`, or holds gradients
            for a leaf whose gradient is now None. Two faults show only in the state's values, and
            so raise only outside `jax.jit`. Under it, a stored id past the end of the table is
            dropped, and a round of dense gradients that is already longer than `every` ends at
            once, on all that it holds.

    >>> tx, table = joh.accumulate(optax.sgd(1.0), every=2), jnp.zeros(3)
    >>> state = tx.init(table)
    >>> for row in (0, 1):
    ...     table, state = tx.step(joh.RowSparse([row], jnp.ones(1), (3,)), state, table)
    >>> table.tolist()
    [-0.5, -0.5, 0.0]

    Where the shapes must not change, as in a `scan` carry or the target of a restore, size the
    state from the largest gradient. Its shapes are enough:

    >>> largest = jax.eval_shape(joh.grad(lambda w, ids: w[ids].sum()), table, jnp.zeros(3, int))
    >>> tx.init(table, largest).ids.shape
    (2, 3)

    The state is `mini_step`, `gradient_step` and `inner_opt_state`, and for each leaf `totals` for
    dense gradients, and `ids` and `rows` for sparse ones. Each of the last three is a scalar until
    it is needed. This is format 1, which all later releases open.
    """
    inner = optimizer_of(tx)
    if inner.accumulates:
        raise ValueError("accumulate cannot wrap another accumulate. Multiply the two every.")
    if static_count(every, "every") < 1:
        raise ValueError(f"every must be 1 or more, got {every}.")

    def init(params: Tree, grads: Tree) -> AccumulateState:
        held = map_to_many(_empty, 3, params)
        if grads is not None:
            sized = lambda grad, *arrays: _with_room(Accumulator(*arrays), grad, every)
            held = map_to_many(sized, 3, _in_stored_layout(grads, None), *held)
        return AccumulateState(jnp.int32(0), jnp.int32(0), inner.init(params, grads), *held)

    def run(request: StepRequest) -> tuple[Tree, AccumulateState]:
        grads, state, params, _ = request.arguments
        checks.check_sparse_gradients(grads, params)
        _check_is_ours(state)
        grads = _in_stored_layout(grads, state.ids)
        _check_state(state, grads, every)
        mini_step = state.mini_step
        is_due = mini_step >= every - 1

        def add(grad: Gradient | None, *arrays: Array) -> tuple[Any, ...]:
            """The gradient for the inner optimizer, and then the leaf's new `Accumulator`."""
            if grad is None:
                return None, *arrays
            held = Accumulator(*arrays)
            held = held._replace(total=_fitted(held.total, _shape_of(grad)))
            held = _with_room(held, grad, every)
            held = _with_gradient(held, grad, mini_step)
            total = _total_of(held, grad, is_due)
            if use_grad_mean:
                total = _mean(total, mini_step, every)
            return total, *_cleared(held, is_due)

        totals, *held = map_to_many(add, 4, grads, state.totals, state.ids, state.rows)
        # The totals are float32 or wider, but the updates must have the dtypes of a plain step.
        tables = float_dtypes(params)
        dtypes = {path: widest(x, tables.get(path, x)) for path, x in float_dtypes(grads).items()}
        request = request.with_arguments(grads=totals, state=state.inner_opt_state)
        result, inner_state = inner.run(request._replace(is_due=is_due, gradient_dtypes=dtypes))

        next_mini_step = jnp.where(is_due, 0, mini_step + 1)
        steps = jnp.where(is_due, optax.safe_increment(state.gradient_step), state.gradient_step)
        return result, AccumulateState(next_mini_step, steps, inner_state, *held)

    optimizer = Optimizer(init, run, inner.rule, inner.key, accumulates=True)
    return LazyTransformation(optimizer.start, optimizer)


def _in_stored_layout(grads: Tree, stored_ids: Tree) -> Tree:
    """`grads`, each in the layout in which its rows are stored.

    The state does not record index axes. They are made to lead, so that the rank of the stored
    arrays tells them, and no others can be mixed in. Only the cells of a matrix may join a round
    of its whole rows.
    """
    ids = arrays_by_path(stored_ids)
    stored = {}
    for path, grad in sparse_by_path(grads).items():
        joins_rows = is_of_cells(grad._layout) and path in ids and ids[path].ndim == 2
        layout = RowLayout(grad.shape) if joins_rows else grad._layout.leading
        stored[path] = in_layout(grad, layout)
    return replaced(grads, stored)


def _mean(total: Gradient, mini_step: Array, every: int) -> Gradient:
    # Under `jit` no check can see that a round was begun with a larger `every`. It ends at once,
    # on the mean of all that it holds. In any other round this factor is exactly 1.
    shrinking = jnp.where(mini_step < every, 1.0, every / (mini_step + 1))
    return total / every * shrinking.astype(total.dtype)


# Adding one leaf's gradient to its `Accumulator`.


def _empty(param: Array | None) -> tuple[Array | None, ...]:
    if param is None:
        return None, None, None
    dtype = wide_dtype(jnp.result_type(param))
    return Accumulator(jnp.zeros((), dtype), jnp.full((), PAD, jnp.int32), jnp.zeros((), dtype))


def _with_room(held: Accumulator, grad: Gradient | None, every: int) -> Accumulator:
    """`held`, grown if need be to take `grad`."""
    if grad is None:
        return held
    if not isinstance(grad, RowSparse):
        if held.total.shape == _shape_of(grad):
            return held
        return held._replace(total=jnp.zeros(_shape_of(grad), held.total.dtype))

    height, *row_shape = grad._layout.flat_shape
    capacity = max(min(grad._num_ids, height), 1)  # Orbax cannot save an empty array.
    if not held.has_rows:
        ids = jnp.full((every, capacity, *_id_shape(grad._layout)), PAD, id_dtype(height))
        rows = jnp.zeros((every, capacity, *row_shape), held.rows.dtype)
        return held._replace(ids=ids, rows=rows)
    return _with_capacity(held, capacity)


def _with_capacity(held: Accumulator, capacity: int) -> Accumulator:
    if capacity <= held.ids.shape[1]:
        return held
    ids, rows = padded(held.ids, 1, capacity, PAD), padded(held.rows, 1, capacity, 0)
    return held._replace(ids=ids, rows=rows)


def _with_gradient(held: Accumulator, grad: Gradient, mini_step: Array) -> Accumulator:
    if not isinstance(grad, RowSparse):
        return held._replace(total=held.total + jnp.asarray(grad, held.total.dtype))
    ids, rows = partitioned(_with_rows_at, held.ids, held.rows, grad, mini_step, out_specs=jax.P)
    return held._replace(ids=ids, rows=rows)


def _with_rows_at(
    all_ids: Array, all_rows: Array, grad: RowSparse, mini_step: Array
) -> tuple[Array, Array]:
    """The ids and rows of the round, with those of `grad` at `mini_step`."""
    height = grad._layout.height
    capacity = all_ids.shape[1]
    ids, rows = merge(grad._parts, height)
    ids = padded(_to_stored(ids, grad._layout), 0, capacity, PAD)
    rows = padded(rows, 0, capacity, 0).astype(all_rows.dtype)
    all_ids, all_rows = jnp.asarray(all_ids), jnp.asarray(all_rows)  # They may be NumPy's.
    return all_ids.at[mini_step].set(ids), all_rows.at[mini_step].set(rows)


def _total_of(held: Accumulator, grad: Gradient, is_due: Array) -> Gradient:
    """The sum of the round's gradients. Until it is due, it touches no row."""
    if not held.has_rows:
        return held.total
    layout = _layout_of(held, grad)
    ids = jnp.where(is_due, _from_stored(held.ids, layout), layout.height)
    parts = [IndexedSlices.of(ids, held.rows)]
    sparse_total = RowSparse._of(parts, grad.shape, held.rows.dtype, axes=layout.axes)
    if held.total.ndim == 0:
        return sparse_total
    return held.total + sparse_total


def _cleared(held: Accumulator, is_due: Array) -> Accumulator:
    """`held`, emptied if its step is due. Rows may stay, since they count only beside an id."""
    return held._replace(
        total=jnp.where(is_due, 0, held.total), ids=jnp.where(is_due, PAD, held.ids)
    )


def _shape_of(grad: Gradient | float) -> tuple[int, ...]:
    return getattr(grad, "shape", ())


def _layout_of(held: Accumulator, grad: Gradient) -> RowLayout:
    """The layout of the rows that `held` has, or must have beside a sparse `grad`."""
    if isinstance(grad, RowSparse):
        return grad._layout
    num_axes = held.ids.shape[2] if held.ids.ndim == 3 else 1
    return RowLayout(_shape_of(grad), tuple(range(num_axes)))


def _id_shape(layout: RowLayout) -> tuple[int, ...]:
    """The shape of one stored id.

    An id of a stack is kept as its place along each axis, which `grow` does not change.
    """
    return () if len(layout.axes) == 1 else (len(layout.axes),)


def _to_stored(ids: Array, layout: RowLayout) -> Array:
    """The stored format marks a spare place with `PAD`, where a kernel has the height."""
    if not _id_shape(layout):
        return jnp.where(ids < layout.height, ids, PAD)
    return jnp.where((ids < layout.height)[:, None], jnp.stack(layout.places(ids), -1), PAD)


def _from_stored(ids: Array, layout: RowLayout) -> Array:
    if not _id_shape(layout):
        return past_the_end(ids, layout.height)
    places = list(jnp.moveaxis(ids, -1, 0))
    is_row = jnp.stack(list(map(is_class, places, layout.index_shape))).all(0)
    return layout.ids(places, is_row)


# Checking that a state was made for these gradients.

_OTHER_TREE = "it gathers gradients for another tree of parameters"


def _check_is_ours(state: Tree) -> None:
    if not all(hasattr(state, field) for field in AccumulateState._fields):
        raise state_error(f"it is a {type(state).__name__}, which accumulate did not make")


def _check_state(state: AccumulateState, grads: Tree, every: int) -> None:
    """Raise if the gradients that `state` holds were gathered for another round or table."""
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(grads, is_none_or_row_sparse)
    try:
        held = [structure.flatten_up_to(tree) for tree in (state.totals, state.ids, state.rows)]
    except ValueError as error:
        raise state_error(_OTHER_TREE) from error

    for (path, grad), *arrays in zip(leaves, *held, strict=True):
        if grad is not None:
            _check_leaf(Accumulator(*arrays), keystr(path), grad, every)
        elif any(getattr(array, "ndim", 0) > 0 for array in arrays):
            raise state_error(f"it gathers gradients for {leaf_name(path)}, whose gradient is None")
    if _is_known_to_hold((state.mini_step < 0) | (state.mini_step >= every)):
        raise state_error(f"it is {state.mini_step} gradients into a round, but every is {every}")


def _check_leaf(held: Accumulator, path: str, grad: Gradient, every: int) -> None:
    shape = _shape_of(grad)
    if not all(map(is_array, held)):
        raise state_error(_OTHER_TREE)
    if held.total.shape not in ((), shape) and _fitted(held.total, shape).shape != shape:
        raise state_error(
            f"state.totals{path} has shape {held.total.shape}, but the gradient has shape {shape}"
        )
    if not held.has_rows:
        return
    if not jnp.issubdtype(held.ids.dtype, jnp.integer):
        raise state_error(f"state.ids{path} has dtype {held.ids.dtype}, but ids are integers")
    if len(held.ids) != every:
        raise state_error(f"it was made with every={len(held.ids)}, but every is {every}")
    layout = _layout_of(held, grad)
    if held.ids.shape[2:] != _id_shape(layout):
        raise state_error(f"state.ids{path} was gathered along other index axes than {layout.axes}")
    if held.rows.shape != held.ids.shape[:2] + layout.row_shape:
        raise state_error(
            f"state.rows{path} has shape {held.rows.shape}, but state.ids{path} and the gradient "
            f"need {held.ids.shape[:2] + layout.row_shape}"
        )
    if _is_known_to_hold((held.ids >= np.array(layout.index_shape, ndmin=held.ids.ndim)).any()):
        raise state_error(
            f"state.ids{path} holds id {held.ids.max()}, but the table has {layout.height} rows"
        )


def _is_known_to_hold(condition: Array) -> bool:
    return not is_tracer(condition) and bool(condition)


# Carrying a round that has begun through `grow`.

Resize = tuple[tuple[int, ...], tuple[int, ...]]
"""The shape of an array before `grow`, and after it."""


def prepared_to_grow(
    old: Accumulator, into: Accumulator, inner_shapes: Collection[Resize], name: str
) -> tuple[Accumulator, Accumulator]:
    """The old and the fresh share of one leaf, such that the first fits into the second.

    Args:
        old: The share of the run so far.
        into: That of the fresh state.
        inner_shapes: Those of each array that the inner optimizer keeps for the leaf.
        name: What a message calls its ids.
    """
    if old.total.ndim:
        old = old._replace(total=_grown_total(old.total, into.total, inner_shapes))
        if not into.total.ndim:
            into = into._replace(total=on_devices_of(old.total, into.total))
    elif into.total.ndim:
        old = old._replace(total=into.total)

    # The capacity for sparse gradients follows the batch, so either may have more.
    if not (old.has_rows and into.has_rows):
        sized = old if old.has_rows else into
        ids, rows = on_devices_of(sized.ids, into.ids), on_devices_of(sized.rows, into.rows)
        return old._replace(ids=ids, rows=rows), into._replace(ids=ids, rows=rows)
    if len(old.ids) != len(into.ids):
        raise ValueError(
            f"grow got {name} from accumulate with every={len(old.ids)}, and a fresh "
            f"one with every={len(into.ids)}. Make the fresh state with the same optimizer."
        )
    return old, _with_capacity(into, old.ids.shape[1])


def _grown_total(total: Array, fresh: Array, inner_shapes: Collection[Resize]) -> Array:
    """`total` in the shape of the grown parameter, or marked if that shape is not known yet.

    A fresh total is a scalar until it is needed, but the inner state may show the new shape.
    """
    shapes = {new for old, new in inner_shapes if old == total.shape}
    if fresh.ndim or len(shapes) == 1:
        return _with_shape(total, fresh.shape or shapes.pop())
    return total[None]  # One more axis tells the next step to pad it.


def _fitted(total: Array, shape: tuple[int, ...]) -> Array:
    """`total`, in `shape` if `grow` has marked it with one more axis."""
    is_marked = total.ndim > len(shape) > 0 and total.shape[0] == 1
    return _with_shape(total, shape) if is_marked else total


def _with_shape(total: Array, shape: tuple[int, ...]) -> Array:
    """`total` without any mark, and padded with zeros. One that does not fit stays as it is."""
    extra = total.ndim - len(shape)
    if extra < 0 or set(total.shape[:extra]) - {1}:
        return total
    widths = [(0, new - old) for old, new in zip(total.shape[extra:], shape, strict=True)]
    if any(after < 0 for _, after in widths):
        return total
    pad = lambda total: jnp.pad(total.reshape(total.shape[extra:]), widths)
    return partitioned(pad, total, out_specs=lambda: jax.P(*spec_of(total)[extra:]))

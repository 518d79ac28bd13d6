"""Computing one entry of a value that `moving.py` has held back, from as little as it needs.

`Rows().at(x, {0: i, 2: j})` is `x[i, :, j]`, for scalars `i` and `j`. Each rule says which entries
of the operands that takes. A lookup of many ids is a `jax.vmap` of this.

Operations that treat each row alone need no rule here: `_jaxpr/row_rules.py` knows them. Those that
move rows have one in `row_moves.py`.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import vary_like
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.control_flow import has_bodies
from jaxonehot._jaxpr.custom_derivatives import row_wise
from jaxonehot._jaxpr.interpreter import as_part_of, built
from jaxonehot._transforms.direct.pending import Application, Held, Pending
from jaxonehot._transforms.direct.row_moves import MOVES, Picks, Request
from jaxonehot._transforms.forward.elementwise import has_elementwise_body


class WithRows(Held):
    """A value that may be computed for some rows alone."""

    row_axes: frozenset[int]
    """The axes that come from the rows of a table."""

    @abc.abstractmethod
    def entries(self, picks: Picks, is_read: Array | None, rows: "Rows") -> Array | None:
        """What `Rows.at` gives, or None if that takes the whole value."""


def row_axes_of(value: Any) -> frozenset[int]:
    return value.row_axes if isinstance(value, WithRows) else frozenset()


class Derived(Pending, WithRows):
    """The result of an operation on a table, or on something that may meet one."""

    def __init__(self, application: Application, number: int, row_axes: frozenset[int]) -> None:
        super().__init__(application, number)
        self.row_axes = row_axes

    def entries(self, picks: Picks, is_read: Array | None, rows: "Rows") -> Array | None:
        name = self.eqn.primitive.name
        request = Request(self, picks, is_read, rows.at, rows.along, self.row_axes)
        is_elementwise = name in compat.ELEMENTWISE or has_elementwise_body(self.eqn)
        rule = MOVES.get("elementwise" if is_elementwise else name)
        with as_part_of(self.eqn):
            result = rule(request) if rule else None
            return _of_row_wise(request) if result is None else result


class Rows:
    """Computes entries, each of them once. `given` is for the `entries` of a caller's own class."""

    def __init__(self, given: Any = None) -> None:
        self.given = given
        self._done: dict[Any, tuple[Array, Any]] = {}

    def at(self, value: Any, picks: Picks, is_read: Array | None) -> Array:
        """`value`, indexed by `picks`, which are in bounds.

        Where `is_read` is False the caller drops the result, so it touches no row of a table.
        """
        if not picks:
            return built(value)
        key = id(value), id(is_read), *((axis, id(picks[axis])) for axis in sorted(picks))
        if key not in self._done:
            # The arguments are kept too, so that no other object can take their `id`.
            self._done[key] = self._compute(value, picks, is_read), (value, picks, is_read)
        return self._done[key][0]

    def of_lookup(self, lookup: Derived) -> Array:
        """All of the result of a `gather` or a slice."""
        row_axes = row_axes_of(lookup.args[0])
        request = Request(lookup, {}, None, self.at, self.along, row_axes)
        result = MOVES[lookup.eqn.primitive.name](request)
        assert result is not None
        return result

    def along(self, request: Request, axis: int, rule: Callable[[Request], Any]) -> Array:
        """The answer to `request`, from those of `rule` for each place along one more axis."""

        def at_place(place: Array) -> Array:
            inner = Rows(self.given)
            picks = {**request.picks, axis: place}
            return rule(request._replace(picks=picks, at=inner.at, along=inner.along))

        size = request.value.aval.shape[axis]
        out_axis = request.other_axes.index(axis)
        return jax.vmap(at_place, out_axes=out_axis)(jnp.arange(size, dtype=id_dtype(size)))

    def _compute(self, value: Any, picks: Picks, is_read: Array | None) -> Array:
        # Without a pick on a row axis, each entry would cost the table, and not just all of them.
        if isinstance(value, WithRows) and (not value.row_axes or value.row_axes & picks.keys()):
            result = value.entries(picks, is_read, self)
            if result is not None:
                return result
        return indexed(jnp.asarray(built(value)), picks, is_read)


def indexed(array: Array, picks: Mapping[int, Any], is_read: Array | None) -> Array:
    """`Rows.at` for an array. Its gradient is one scatter, with an index for each long axis."""
    axes = tuple(sorted(int(axis) for axis in picks if array.shape[axis] > 1))
    shape = [size for axis, size in enumerate(array.shape) if axis not in picks]
    if not axes:
        return array.reshape(shape)

    dtype = id_dtype(max(array.shape))
    index = jnp.stack([jnp.asarray(picks[axis]).astype(dtype) for axis in axes])
    numbers = lax.GatherDimensionNumbers(tuple(range(array.ndim - len(axes))), axes, axes)
    sizes = [1 if axis in axes else size for axis, size in enumerate(array.shape)]

    def read(index: Array) -> Array:
        return lax.gather(array, index, numbers, sizes, mode="promise_in_bounds").reshape(shape)

    if is_read is None:
        return read(index)
    # The gradient leaves out an index that is out of bounds, but XLA reads the edge for it. The
    # loss may have cut that row off, and a NaN made of it would reach other leaves' gradients.
    entry = read(jnp.where(is_read, index, max(array.shape)))
    return jnp.where(is_read, entry, lax.stop_gradient(read(index)))


def _of_row_wise(request: Request) -> Array | None:
    """Run the equation on operands that are one row high along each axis that it treats alone."""
    value = request.value
    picks = request.picks
    rules = {axis: rule for axis in sorted(picks) if (rule := row_wise(value.eqn, axis))}
    first = next((axis for axis in rules if axis in request.row_axes or not request.row_axes), None)
    if first is None:
        return None
    if has_bodies(value.eqn) or any(rule.needs_id for rule in rules.values()):
        rules = {first: rules[first]}

    operands = []
    for position, arg in enumerate(value.args):
        sources = {rule.operand_axes[position]: picks[axis] for axis, rule in rules.items()}
        its_picks = {source: place for source, place in sources.items() if source is not None}
        operand = request.at(arg, its_picks, request.is_read)
        operands.append(operand if len(rules) == 1 else lax.expand_dims(operand, list(its_picks)))
    operands = vary_like(operands, operands)

    if len(rules) == 1:
        result = rules[first].on_one_row(jnp.asarray(picks[first]), operands)[value.number]
    else:
        result = lax.squeeze(compat.bind(value.eqn, operands)[value.number], list(rules))
    others = {axis: place for axis, place in picks.items() if axis not in rules}
    shifted = {axis - sum(gone < axis for gone in rules): place for axis, place in others.items()}
    return indexed(result, shifted, None)

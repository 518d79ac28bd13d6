"""`deferred`, as an Optax transformation."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath

from jaxonehot._optimizers import models
from jaxonehot._optimizers.deferred import ledger as ledgers
from jaxonehot._optimizers.deferred.catching_up import catch_up
from jaxonehot._optimizers.deferred.flat_tables import start_ledger
from jaxonehot._optimizers.deferred.function import Call
from jaxonehot._optimizers.deferred.nnx_objects import with_nnx_objects
from jaxonehot._optimizers.deferred.optimizer import Optimizer
from jaxonehot._optimizers.deferred.state import DeferredState
from jaxonehot._optimizers.deferred.stepping import run_deferred
from jaxonehot._optimizers.lazy import Rule, init_with
from jaxonehot._optimizers.placement import split_like
from jaxonehot._optimizers.rounding import Seed, seed_of_step
from jaxonehot._optimizers.tracing import Arguments
from jaxonehot._optimizers.transformation import (
    LazyTransformation,
    Rounding,
    Update,
    with_rounding,
    without_rounding,
)
from jaxonehot._optimizers.trees import Tree, arrays_by_path
from jaxonehot._rowsparse import is_row_sparse


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredUpdate(Update):
    """An Optax transformation holds only two functions, so `update` carries the others."""

    catch_up: Callable[[Tree, Tree, Call | None, Seed | None], tuple[Tree, Tree]]
    optimizer: Optimizer | None = None
    """What `deferred` was given. It is None once `accumulate` has wrapped that."""

    def with_rounding(self, rounding: Rounding) -> Self:
        def catch_up(params: Tree, state: Tree, call: Call | None, _: Any) -> tuple[Tree, Tree]:
            # A row pays at most once between two steps, so all those calls can share a seed.
            seed = seed_of_step(state)
            params, inner_state = self.catch_up(params, state.inner_state, call, seed)
            return params, state._replace(inner_state=inner_state)

        return dataclasses.replace(super().with_rounding(rounding), catch_up=catch_up)


class DeferredTransformation(LazyTransformation):
    """A `LazyTransformation` whose idle rows owe their steps, and that also has `catch_up`."""

    def catch_up(
        self,
        params: Any,
        state: Any,
        fun: Callable[..., Any] | None = None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """Pay what is owed by the rows that `fun(params, *args, **kwargs)` reads.

        Returns `(params, state)`, in which those rows are the dense run's. `fun` may return
        anything. It is traced, and only as much of it runs as leads to its ids. A leaf that it uses
        whole is caught up whole, and with no `fun` all are. A second call changes nothing.

        An NNX model and the `opt_state` of its `nnx.Optimizer` are changed in place.

        Raises:
            ValueError: If the ids of a lookup depend on rows that may owe steps, or if `fun`
                writes to a `jax.Ref` or has an `io_callback`.
        """
        if fun is None and (args or kwargs):
            raise TypeError("catch_up got arguments for a function, but None for that function.")
        if fun is not None and not callable(fun):
            raise TypeError(
                f"catch_up needs a function of the parameters, such as the loss, got {fun!r}. "
                "Call it as catch_up(params, state, loss_fn, batch)."
            )
        assert isinstance(self.update, DeferredUpdate)
        call = None if fun is None else Call(fun, args, kwargs)
        update = self.update
        catch_up = lambda params, state, call: update.catch_up(params, state, call, None)
        return with_nnx_objects(catch_up, params, state, call)


def deferred(
    tx: optax.GradientTransformation,
    *,
    stochastic_rounding: Array | None = None,
    extra_args: Mapping[str, Any] | None = None,
) -> DeferredTransformation:
    """The run of the dense optimizer `tx`, at the cost of the rows that each batch touches.

    Under momentum or weight decay, `tx` also moves the rows whose gradient is zero. Here a row owes
    those steps, and pays them all at once when it is next needed. Call `catch_up` with the loss
    before taking its gradient, and without a function before using or exporting a whole table.

    `init(params)` gives each leaf a ledger, of about 5 bytes a row. With
    `init(params, grads)` only the leaves with a sparse gradient get one, which is cheaper for
    dense layers, and is needed where a gradient has other `index_axes` than axis 0. There `grads`
    may come from `jax.eval_shape`. Otherwise it is used as `lazy` is.

    Args:
        tx: An Optax optimizer.
        stochastic_rounding: A PRNG key, as for `lazy`. What `catch_up` pays is rounded so too.
        extra_args: An example of each keyword that `tx.update` needs, such as `{"value": 0.0}`.

    Raises:
        ValueError: From the first update, if `lazy` would refuse `tx`, or if what `tx` does with a
            zero gradient has no closed form, as for Lion.

    >>> tx, table = joh.deferred(optax.sgd(0.5, momentum=0.5)), jnp.zeros(1000)
    >>> state = tx.init(table)
    >>> for row in (998, 999):
    ...     table, state = tx.step(joh.RowSparse([row], jnp.ones(1), (1000,)), state, table)
    >>> table[998:].tolist()
    [-0.5, -0.5]
    >>> table, state = tx.catch_up(table, state)
    >>> table[998:].tolist()
    [-0.75, -0.5]
    """
    tx, inner_key = without_rounding(tx)
    if isinstance(tx, DeferredTransformation):
        return with_rounding(tx, stochastic_rounding, inner_key)
    rule = Rule.of(tx)
    optimizer = Optimizer(rule.as_given, dict(extra_args or {}), rule)

    def init(params: Tree, grads: Tree = None) -> DeferredState:
        params = models.trainable(params)
        gradients = arrays_by_path(grads)

        def ledger_of(path: KeyPath, leaf: Any) -> ledgers.Ledger:
            may_be_sparse = grads is None or is_row_sparse(gradients.get(path))
            is_real = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            if may_be_sparse and is_real:
                return start_ledger(jnp.asarray(leaf), gradients.get(path))
            return ledgers.not_kept()

        structure: Any
        leaves, structure = jax.tree.flatten_with_path(params)
        all_ledgers = [ledger_of(path, leaf) for path, leaf in leaves]
        stamps, clocks, histories = (
            structure.unflatten(ledger[field] for ledger in all_ledgers) for field in range(3)
        )
        inner_state, stamps = split_like((init_with(tx, params, grads), stamps), params)
        return DeferredState(inner_state, stamps, clocks, histories)

    def run(arguments: Arguments, apply: bool, seed: Seed | None) -> tuple[Tree, Tree]:
        return run_deferred(optimizer.for_seed(seed), arguments, apply, seed)

    def pay(params: Tree, state: Tree, call: Call | None, seed: Seed | None) -> tuple[Tree, Tree]:
        return catch_up(optimizer.for_seed(seed), params, state, call, seed)

    update = DeferredUpdate(run, pay, optimizer)
    return with_rounding(DeferredTransformation(init, update), stochastic_rounding, inner_key)

"""What every optimizer of this package is, to a user and to the optimizers that wrap it.

A user holds a `LazyTransformation`. Its `update` is an `Optimizer`, and wrappers build on that:

    accumulate(lazy(adam, stochastic_rounding=key), 2)

makes an `Optimizer` whose `run` gathers gradients and hands a `StepRequest` to the inner `run`.
It takes over the inner key. Only the outermost optimizer is ever called as an `update`, so models
are taken apart once and the key's state lies outermost, whichever part was given the key.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import optax
from jax import Array

from jaxonehot._core.models import split
from jaxonehot._optimizers import rounding, trees
from jaxonehot._optimizers.precision import Dtypes
from jaxonehot._optimizers.rounding import RoundingState, Seed
from jaxonehot._optimizers.tracing import Arguments, DenseOptimizer, is_tracing_an_update
from jaxonehot._optimizers.trees import Tree


class StepRequest(NamedTuple):
    """One step that an optimizer is asked for."""

    arguments: Arguments
    applies: bool
    """Whether the first result is the new parameters, or else the updates."""
    seed: Seed | None = None
    """With one, 16-bit results are rounded at random."""
    is_due: Array | None = None
    """If it is given and false, the step changes nothing."""
    gradient_dtypes: Dtypes | None = None
    """The dtypes of the user's gradients, where a wrapper hands on wider ones."""

    def with_arguments(self, **changed: Any) -> "StepRequest":
        return self._replace(arguments=self.arguments._replace(**changed))


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """The functions of an optimizer. None of the fields knows of a `RoundingState`."""

    init: Callable[[Tree, Tree], Tree]
    """The state for the trained parameters. The second argument is their gradients, or None."""
    run: Callable[[StepRequest], tuple[Tree, Tree]]
    """The updates or the new parameters, and the new state."""
    rule: DenseOptimizer
    """The dense optimizer that it steps by."""
    key: Array | None = None
    """The key for stochastic rounding."""
    accumulates: bool = False
    """Whether most calls only gather gradients."""

    def with_key(self, key: Any) -> "Optimizer":
        """The optimizer that rounds by `key`. None leaves it as it is."""
        if key is None:
            return self
        return dataclasses.replace(self, key=rounding.checked_key(key))

    def start(self, params: Tree, grads: Tree = None) -> Tree:
        """The public `init`."""
        params = trees.trainable(params)
        state = self.init(params, grads)
        if self.key is None:
            return state
        state = rounding.with_exact_hyperparams(state, lambda wide: self.init(wide, None), params)
        rounding.warn_of_float16_squares(state)
        return RoundingState.start(state, self.key)

    def __call__(
        self, updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        """The public `update`."""
        if not split(updates).is_equinox:
            return self._run(Arguments(updates, state, params, extra_args), applies=False)
        if params is not None:
            params = trees.where_trained(updates, params)
        updates, state = self._run(Arguments(updates, state, params, extra_args), applies=False)
        return trees.for_apply_updates(updates, knows_dtypes=params is not None), state

    def step(self, arguments: Arguments) -> tuple[Tree, Tree]:
        """The public `step`."""
        trained = trees.where_trained(arguments.grads, arguments.params)
        trained, state = self._run(arguments._replace(params=trained), applies=True)
        return trees.with_the_rest(trained, arguments.params), state

    def _run(self, arguments: Arguments, applies: bool) -> tuple[Tree, Tree]:
        """`run`, inside the `RoundingState` if there is a key."""
        if self.key is None:
            return self.run(StepRequest(arguments, applies))
        _check_can_round(arguments)
        state = arguments.state
        seed = rounding.seed_of_step(state)
        request = StepRequest(arguments._replace(state=state.inner_state), applies, seed)
        result, inner_state = self.run(request)
        if not applies:
            result = rounding.sealed(result, arguments.params, as_leaves=split(result).is_equinox)
        return result, RoundingState(inner_state, state.rounding_key, state.rounding_step + 1)


def _check_can_round(arguments: Arguments) -> None:
    if arguments.params is None:
        raise ValueError(
            "stochastic_rounding needs the parameters. Call update(grads, state, params)."
        )
    if is_tracing_an_update.get():
        raise ValueError(
            "An optimizer with stochastic_rounding is a part of another, which would round its "
            "results again. Give the key to the outermost lazy."
        )


class LazyTransformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that takes `RowSparse` gradients, and also has `step`.

    `init(params, grads=None)` makes the state. Only `accumulate` and `rowwise_adagrad` have a use
    for `grads`. `update(grads, state, params=None, **extra_args)` is Optax's, and gives a
    `RowSparse` update for each such gradient. Extra arguments pass through `update` and `step`.

    >>> tx, table = joh.lazy(optax.sgd(0.5)), jnp.ones(3)
    >>> updates, state = tx.update(joh.RowSparse([2], jnp.ones(1), (3,)), tx.init(table), table)
    >>> optax.apply_updates(table, updates).tolist()
    [1.0, 1.0, 0.5]

    **Dtypes.** Each leaf is stepped in float32, or in float64 if its gradient, its state or its
    parameter has that. Each result is rounded once as it is stored, so a 16-bit step is closer to
    the float32 one than Optax's own is.

    - The state keeps the dtypes that the optimizer gives it, `mu_dtype` included. Inside a
      `lax.cond`, as under `apply_if_finite`, a moment with such a named dtype decays by a 16-bit
      factor, as it does in Optax. For a float16 table with float32 moments, call `init` on a
      float32 copy of it, or on its shape.
    - If any parameter, gradient or state has 16 bits, casts to 16 bits in your own rule are
      dropped. `lax.reduce_precision` always rounds.
    - A dense update has the dtype that Optax gives it, or its parameter's if that is wider. Adding
      a 16-bit one rounds a second time, so it may differ from `step` in the last bit.
    - A sparse update has the wider dtype of the gradient and the table, or the gradient's if
      `update` is not given the parameters. Its rows are stored in float32 or wider, and rounded
      once as they are added, whatever the table's dtype.
    - For mixed precision, cast the parameters inside the loss. A table that is cast before `grad`
      sees it may be converted whole.
    - If a gradient is wider than its table, use `step`. Adding the update would convert the table.
    - On a CPU, where the native core does not run, JAX 0.10 converts a whole bfloat16 table to
      write a row, or to read one inside a loop. A write warns. Build the core, upgrade JAX, or
      store the table in float32 and cast it at the lookup.

    **Equinox.** `init`, `update` and `step` all take the whole model, unfiltered.
    `eqx.apply_updates` takes only arrays, so for a tree that holds an Equinox module `update`
    returns a scatter into zeros. XLA folds that into the table when both are under one `jax.jit`,
    with `optax.apply_updates` too. The exception is bfloat16 on a CPU: there XLA converts the whole
    table, and `update` warns. `step` needs no folding.

    **Sealed updates.** Arithmetic would spoil an update that was rounded stochastically, or a
    16-bit one that `update` made for an Equinox model without the parameters. On those it raises.
    They can be added to their table, the second kind within the same `jax.jit`, and `global_norm`
    and `todense` read them.
    """

    if TYPE_CHECKING:  # Optax ships no py.typed, so a checker sees nothing of the base class.
        init: Callable[..., Any]
        update: Callable[..., tuple[Any, Any]]

        def __init__(
            self, init: Callable[..., Any], update: Callable[..., tuple[Any, Any]]
        ) -> None: ...

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        """`update` and `optax.apply_updates` in one, which is faster. Returns `(params, state)`.

        A leaf of `params` whose gradient is None stays as it is.
        """
        assert isinstance(self.update, Optimizer)
        return self.update.step(Arguments(grads, state, params, extra_args))

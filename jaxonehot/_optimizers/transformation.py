"""What every optimizer of this package is: an Optax transformation that also has `step`."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import optax
from jax import Array

from jaxonehot._core.frameworks import holds_equinox_module
from jaxonehot._optimizers import models
from jaxonehot._optimizers.float32 import warn_of_float16_squares, with_exact_hyperparams
from jaxonehot._optimizers.rounding import (
    RoundingState,
    Seed,
    checked_key,
    sealed,
    seed_of_step,
)
from jaxonehot._optimizers.tracing import Arguments, is_tracing
from jaxonehot._optimizers.trees import Tree

Run = Callable[[Arguments, bool, Seed | None], tuple[Tree, Tree]]
"""Gives the updates and the new state. If its flag is set, it applies the updates to the
parameters, and gives those instead. With a seed it rounds at random."""


class Rounding(NamedTuple):
    """What an optimizer that rounds at random was made from."""

    inner: "LazyTransformation"
    key: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """An Optax `update` function that can also apply what it computes."""

    run: Run
    rounding: Rounding | None = dataclasses.field(default=None, kw_only=True)

    def __call__(
        self, updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        if not holds_equinox_module(updates):
            return self.run(Arguments(updates, state, params, extra_args), False, None)
        if params is not None:
            params = models.where_trained(updates, params)
        updates, state = self.run(Arguments(updates, state, params, extra_args), False, None)
        return models.as_leaves(updates, knows_dtypes=params is not None), state

    def step(self, arguments: Arguments) -> tuple[Tree, Tree]:
        trained = models.where_trained(arguments.grads, arguments.params)
        trained, state = self.run(arguments._replace(params=trained), True, None)
        return models.with_the_rest(trained, arguments.params), state

    def with_rounding(self, rounding: Rounding) -> Self:
        """The same update, for a `RoundingState`."""

        def run(arguments: Arguments, apply: bool, _: None) -> tuple[Tree, RoundingState]:
            _check_can_round(arguments)
            state = arguments.state
            seed = seed_of_step(state)
            result, inner_state = self.run(arguments._replace(state=state.inner_state), apply, seed)
            if not apply:
                result = sealed(result, arguments.params)
            return result, RoundingState(inner_state, state.rounding_key, state.rounding_step + 1)

        return dataclasses.replace(self, run=run, rounding=rounding)  # type: ignore[arg-type]


def _check_can_round(arguments: Arguments) -> None:
    if arguments.params is None:
        raise ValueError(
            "stochastic_rounding needs the parameters. Call update(grads, state, params)."
        )
    if is_tracing.get():
        raise ValueError(
            "An optimizer with stochastic_rounding is a part of another, which would round its "
            "results again. Give the key to the outermost lazy or deferred."
        )


class LazyTransformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that takes `RowSparse` gradients, and also has `step`."""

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
        assert isinstance(self.update, Update)
        return self.update.step(Arguments(grads, state, params, extra_args))


Transformation = TypeVar("Transformation", bound=LazyTransformation)


def without_rounding(tx: Any) -> tuple[Any, Array | None]:
    """Any optimizer as it is without stochastic rounding, and its key if it had one.

    A wrapper puts the rounding back outside itself. So there is one layout for the state, whichever
    part was given the key.
    """
    update = getattr(tx, "update", None)
    if isinstance(update, Update) and update.rounding is not None:
        return update.rounding
    return tx, None


def with_rounding(tx: Transformation, *keys: Any) -> Transformation:
    """`tx`, rounding at random by the first of `keys` that is not None, if there is one."""
    key = next((checked_key(key) for key in keys if key is not None), None)
    if key is None:
        return tx

    def init(params: Tree, grads: Tree = None) -> RoundingState:
        state = with_exact_hyperparams(tx.init(params, grads), tx.init, params)
        warn_of_float16_squares(state)
        return RoundingState.start(state, key)

    assert isinstance(tx.update, Update)
    return type(tx)(init, tx.update.with_rounding(Rounding(tx, key)))

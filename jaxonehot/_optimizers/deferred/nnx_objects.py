"""`catch_up` on a Flax NNX model and the `opt_state` of its `nnx.Optimizer`."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxonehot._core.frameworks import instance_test
from jaxonehot._optimizers.deferred.function import Call
from jaxonehot._optimizers.deferred.state import DeferredState
from jaxonehot._optimizers.trees import Tree

CatchUp = Callable[[Tree, Tree, Call | None], tuple[Tree, Tree]]


def with_nnx_objects(catch_up: CatchUp, params: Tree, state: Tree, call: Call | None) -> Any:
    """`catch_up`. A model whose state was made from its `nnx.State` is changed in place, with that.

    Both must change, or neither: a model that had paid, beside a state that still owed, would pay
    a second time.
    """
    if not instance_test("flax.nnx", "Module")(params):
        return catch_up(params, state, call)
    nnx = sys.modules["flax.nnx"]
    is_ours = lambda node: isinstance(node, DeferredState)
    ours = next(filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours)), None)
    if ours is None or not isinstance(ours.stamps, nnx.State):
        return catch_up(params, state, call)

    trained_paths = set(nnx.to_flat_state(ours.stamps).paths)
    graph, trained, rest = nnx.split(params, lambda path, _: path in trained_paths, ...)
    if call is not None:
        fun = call.fun

        def of_trained(trained: Tree, /, *args: Any, **kwargs: Any) -> Any:
            return fun(nnx.merge(graph, trained, rest, copy=True), *args, **kwargs)

        call = call._replace(fun=of_trained)

    def stored(old: Any, new: Any) -> Any:
        if not isinstance(old, nnx.Variable):
            return new
        old.set_value(new)
        return old

    trained, new_state = catch_up(nnx.as_pure(trained), nnx.as_pure(state), call)
    nnx.update(params, trained)
    is_variable = lambda node: isinstance(node, nnx.Variable)
    return params, jax.tree.map(stored, state, new_state, is_leaf=is_variable)

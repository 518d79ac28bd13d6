"""Running the passes, from a loss and its inputs to the value and the gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._encoding.tag import watch_tags
from jaxonehot._jaxpr.compat import NEEDS_A_VALUE, Program
from jaxonehot._jaxpr.interpreter import all_built, trace
from jaxonehot._jaxpr.sources import is_raised_by_us
from jaxonehot._transforms.backward.forms import DENSE, Form
from jaxonehot._transforms.backward.replay import replay
from jaxonehot._transforms.backward.sparsity import forms_in
from jaxonehot._transforms.backward.values import SumOfRows
from jaxonehot._transforms.decision import decide_all, if_as_large_as_its_table
from jaxonehot._transforms.direct.choosing import Rewritten, with_direct_lookups
from jaxonehot._transforms.forward import postponing, stock_lookups
from jaxonehot._transforms.forward.lookups import uses_of_inputs
from jaxonehot._transforms.leaves import Leaf

Loss = Callable[..., tuple[Array, Any]]
"""From the differentiated arrays, a scalar and anything else."""


class Outcome(NamedTuple):
    value: Array
    aux: Any
    gradients: list[Any]
    warnings: list[Warning]


class _Forward(NamedTuple):
    """The results of `jax.vjp`, and how the loss uses each input."""

    value: Array
    pullback: Callable[[Array], Any]
    aux: Any
    rewritten: Rewritten


def differentiate(loss: Loss, values: list[Any], leaves: list[Leaf]) -> Outcome:
    """The gradient of `loss` for each of `values`, which `leaves` describe."""
    with watch_tags() as dense_shapes:
        forward = _traced_forward(loss, values, leaves)
        is_traced = forward is not None
        if forward is None:
            forward = _untraced_forward(loss, values)

    to_warn_of: list[Warning] = []
    if dense_shapes and not is_traced:
        to_warn_of.append(
            UserWarning(
                f"A dense one-hot matrix of shape {dense_shapes[0]} was built, because this "
                "function branches on array values and so cannot be traced. Write x @ table, or "
                "use lax.cond."
            )
        )

    def choose(forms: list[Form]) -> list[bool]:
        decisions = decide_all(leaves, forward.rewritten, forms)
        to_warn_of.extend(decision.warning for decision in decisions if decision.warning)
        return [decision.is_sparse for decision in decisions]

    gradients = _backward(forward, choose)
    for position in sorted(forward.rewritten.tables):
        if warning := if_as_large_as_its_table(leaves[position], gradients[position]):
            to_warn_of.append(warning)
    return Outcome(forward.value, forward.aux, gradients, to_warn_of)


def _traced_forward(loss: Loss, values: list[Any], leaves: list[Leaf]) -> _Forward | None:
    """The forward pass with cheap lookups, or None if the user's code needs array values.

    Outside `jit`, `jax.grad` lets a function and its custom rules branch on their values.
    """
    try:
        program, combine = trace(loss, *values)
    except (TypeError, IndexError):
        # Only the user's function has run. A traced shape or slice bound raises one of these plain
        # errors, and a real fault recurs when the function is run on its values.
        return None

    is_wanted = [bool(leaf.request) and not leaf.is_in_named_vector for leaf in leaves]
    direct = with_direct_lookups(program, values, is_wanted, uses_of_inputs)
    pairs = zip(direct.uses, leaves, strict=True)
    postpones = [use.reads.should_postpone(bool(leaf.request)) for use, leaf in pairs]
    program = direct.program
    if any(postpones):
        program = _postponed(program, values, postpones)
    rewritten = lambda *values: combine(stock_lookups.rewrite(program, values))
    try:
        value, pullback, aux = jax.vjp(rewritten, *values, has_aux=True)
    except NEEDS_A_VALUE as error:
        if is_raised_by_us(error):
            raise
        return None
    return _Forward(value, pullback, aux, direct)


def _postponed(program: Program, values: list[Any], postpones: list[bool]) -> Program:
    """`program`, with what is done to each input that `postpones` moved behind its lookups."""

    def rewritten(*values: Array) -> list[Array]:
        pairs = zip(values, postpones, strict=True)
        marked = [postponing.OnlyLookedUp(value) if flag else value for value, flag in pairs]
        return [jnp.asarray(result) for result in all_built(postponing.rewrite(program, marked))]

    return trace(rewritten, *values)[0]


def _untraced_forward(loss: Loss, values: list[Any]) -> _Forward:
    """Run the loss on its values. Its derivative is a program all the same, and shows its uses."""
    value, linear, aux = jax.linearize(loss, *values, has_aux=True)
    program, _ = trace(lambda *tangents: jnp.asarray(linear(*tangents)), *values)
    uses = uses_of_inputs(program, judges_constants=True)
    unchanged = Rewritten(program, uses, uses, frozenset())
    return _Forward(value, jax.linear_transpose(linear, *values), aux, unchanged)


def _backward(forward: _Forward, choose: Callable[[list[Form]], list[bool]]) -> list[Any]:
    """The gradients. From their forms, `choose` says which are to be sparse."""
    one = jnp.ones_like(forward.value)
    try:
        program, combine = trace(lambda one: list(map(jnp.asarray, forward.pullback(one))), one)
    except NEEDS_A_VALUE as error:
        if is_raised_by_us(error):
            raise
        # A custom backward rule branches on its values, so all gradients are arrays.
        choose([DENSE] * len(forward.rewritten.uses))
        return list(forward.pullback(one))

    forms = forms_in(program)
    gradients = combine(replay(forms, [one], choose(forms.results)))
    return [g.as_row_sparse() if isinstance(g, SumOfRows) else g for g in gradients]

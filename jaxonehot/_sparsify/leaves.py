"""Which leaves of the arguments are differentiated, and what was asked for each."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxonehot._components import ComponentArray
from jaxonehot._core.frameworks import split
from jaxonehot._core.trees import partition
from jaxonehot._encoding.quantized import QuantizedTable, no_gradient
from jaxonehot._jaxpr.compat import NEEDS_A_VALUE


class Leaf(NamedTuple):
    """One array that is differentiated."""

    name: str
    """Such as `params['table']`."""
    shape: tuple[int, ...]
    is_in_named_vector: bool
    """A `ComponentArray` holds one array, which cannot be anything else."""
    request: bool | None
    """Its entry of `sparse=`."""
    is_singled_out: bool
    """Whether `sparse=` is a tree, rather than one choice for all leaves."""

    @property
    def is_demanded(self) -> bool:
        """Whether it must get a `RowSparse`, however the loss uses it."""
        return bool(self.request) and self.is_singled_out


class Differentiated:
    """The arguments of `fun` at `argnums`, and those of their leaves that get a gradient."""

    def __init__(
        self, fun: Callable[..., Any], args: Sequence[Any], argnums: int | Sequence[int]
    ) -> None:
        self._fun = fun
        self._is_single = not isinstance(argnums, Sequence)
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        self.positions = _positions(numbers, len(args))
        self.trees = tuple(args[position] for position in self.positions)
        self._refuse_quantized_tables()
        self._flags = [flag for tree in self.trees for flag in _differentiable(tree)]
        self.values, self.with_values = partition(self.trees, self._flags)

    def _refuse_quantized_tables(self) -> None:
        """Their bytes would pass for integers, and silently get no gradient."""
        is_quantized = lambda node: isinstance(node, QuantizedTable)
        for path, node in jax.tree.leaves_with_path(self.trees, is_quantized):
            if is_quantized(node):
                raise no_gradient(self._name(path))

    def refuse_trained_refs(self, loss: Callable[[tuple[Any, ...]], Array]) -> None:
        """Raise if `loss` of the arguments is differentiable in a `jax.Ref` among them.

        A ref gets no gradient, and so would never be trained. One that only keeps statistics stays.
        """
        refs, with_refs = partition(self.trees, _is_float_ref)
        if not refs:
            return
        identity = jax.custom_jvp(lambda value: value)

        @functools.partial(identity.defjvp, symbolic_zeros=True)
        def refuse_any_change(values: Any, changes: Any) -> tuple[Array, Any]:
            if isinstance(changes[0], SymbolicZero):
                return values[0], changes[0]
            leaves = jax.tree.leaves_with_path(self.trees)
            names = " or ".join(self._name(path) for path, leaf in leaves if _is_float_ref(leaf))
            raise TypeError(
                f"The loss is differentiable in {names}, but a jax.Ref gets no gradient. Pass "
                "ref[...] to train it, or read it through lax.stop_gradient."
            )

        of_contents = lambda *contents: identity(loss(with_refs(map(jax.new_ref, contents))))
        types = [jax.ShapeDtypeStruct(ref.shape, ref.dtype) for ref in refs]
        # A loss that branches on values cannot be traced, and to run it would repeat its writes.
        with contextlib.suppress(*NEEDS_A_VALUE):
            jax.eval_shape(lambda contents: jax.jvp(of_contents, contents, contents), types)

    def _name(self, path: Any) -> str:
        """Such as `params['table']`."""
        argument = _argument_name(self._fun, self.positions[path[0].idx])
        return argument + jax.tree_util.keystr(path[1:])

    def gradients(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments with `values` for the differentiated leaves, and None for the others."""
        remaining = iter(values)
        leaves = [next(remaining) if flag else None for flag in self._flags]
        return jax.tree.unflatten(jax.tree.structure(self.trees), leaves)

    def as_result(self, trees: tuple[Any, ...]) -> Any:
        """One tree for one `argnums`, and a tuple for several."""
        return trees[0] if self._is_single else trees

    def leaves(self, sparse: Any) -> list[Leaf]:
        """The description of each of `values`."""
        is_named = lambda x: isinstance(x, ComponentArray)
        named = [is_named(x) for x in jax.tree.leaves(self.trees, is_leaf=is_named)]
        requests = self._requests(sparse)
        is_tree = sparse is not None and not isinstance(sparse, bool)
        arguments = [_argument_name(self._fun, position) for position in self.positions]

        leaves = []
        for number, (path, value) in enumerate(jax.tree.leaves_with_path(self.trees)):
            name = arguments[path[0].idx] + jax.tree_util.keystr(path[1:])
            shape = getattr(value, "shape", ())
            leaves.append(Leaf(name, shape, named[number], requests[number], is_tree))
        return list(itertools.compress(leaves, self._flags))

    def _requests(self, sparse: Any) -> list[bool | None]:
        """The entry of `sparse` for every leaf."""
        structure: Any
        choices, structure = jax.tree.flatten(sparse, is_leaf=lambda x: x is None)
        try:
            subtrees = structure.flatten_up_to(self.as_result(self.trees))
        except ValueError as error:
            raise ValueError(
                f"sparse must have the structure of the gradient, or be a prefix of it. {error}"
            ) from None

        requests = []
        for choice, subtree in zip(choices, subtrees, strict=True):
            if choice is not None and not isinstance(choice, bool | np.bool_):
                raise TypeError(
                    f"sparse takes None, True, False or a pytree of them, got {choice!r}."
                )
            request = None if choice is None else bool(choice)
            requests += [request] * len(jax.tree.leaves(subtree))
        return requests


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    if not all(isinstance(number, int | np.integer) for number in argnums):
        raise TypeError(
            f"argnums takes integers, got {argnums!r}. To train part of an NNX model, "
            "give nnx.Optimizer that filter as wrt=."
        )
    if not all(-count <= number < count for number in argnums):
        raise TypeError(
            f"argnums={argnums} needs more than the {count} positional arguments that were given. "
            "Pass what is differentiated by position."
        )
    positions = [number % count for number in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice. List each once.")
    return positions


def _is_float_ref(leaf: Any) -> bool:
    return isinstance(leaf, jax.Ref) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _differentiable(tree: Any) -> list[bool]:
    """For each leaf, whether it gets a gradient."""
    leaves = jax.tree.leaves(tree)
    flags = split(tree).is_parameter
    if leaves and not any(flags):
        kinds = sorted({str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in leaves})
        raise TypeError(
            f"grad needs float or complex arrays to differentiate, got only {', '.join(kinds)}. "
            "Put the parameters first, or name their position with argnums."
        )
    return flags


def _argument_name(fun: Callable[..., Any], position: int) -> str:
    try:
        parameter = list(inspect.signature(fun).parameters.values())[position]
    except (IndexError, TypeError, ValueError):
        return f"args[{position}]"
    return parameter.name if parameter.kind < parameter.VAR_POSITIONAL else f"args[{position}]"

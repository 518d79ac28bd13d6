"""Taking the arguments and the results of a function apart, into arrays and all that is static."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from jaxonehot._core.models import instance_test
from jaxonehot._core.trees import partition
from jaxonehot._jit.deferred_table import DeferredTable, is_deferred

_ARRAYS = (
    *(jax.Array, jax.core.Tracer, jax.Ref, jax.ShapeDtypeStruct),
    *(np.ndarray, np.generic, DeferredTable),
)
_NUMBERS = (bool, int, float, complex)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value that has no leaves. Its type counts too, since `1 == 1.0 == True`."""

    value: Any
    kind: type

    def __post_init__(self) -> None:
        try:
            hash(self.value)
        except TypeError as error:
            raise TypeError(
                f"Under jit, whatever is no array is static and must be hashable: {error}."
            ) from None


class Skeleton(NamedTuple):
    """A pytree without its arrays. Equal ones compile to one program."""

    structure: Any
    statics: tuple[Static | None, ...]
    """For each leaf, None if it is an array."""

    def filled(self, arrays: Iterable[Any]) -> Any:
        if not any(self.statics):
            return self.structure.unflatten(arrays)
        remaining = iter(arrays)
        return self.structure.unflatten(
            next(remaining) if x is None else x.value for x in self.statics
        )

    def paths(self) -> list[KeyPath]:
        """The path of each array."""
        tree = self.structure.unflatten([object()] * len(self.statics))
        pairs = zip(jax.tree.leaves_with_path(tree), self.statics, strict=True)
        return [path for (path, _), static in pairs if static is None]

    def broadcast(self, prefix: Any) -> list[Any]:
        """For each array, the leaf of `prefix` that stands over it."""
        tree = self.structure.unflatten([object()] * len(self.statics))
        structure: Any
        choices, structure = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
        pairs = zip(choices, structure.flatten_up_to(tree), strict=True)
        each = [choice for choice, subtree in pairs for _ in jax.tree.leaves(subtree)]
        return [x for x, static in zip(each, self.statics, strict=True) if static is None]


class Pattern:
    """Which leaves are arrays, in all the pytrees that have this structure and leaves of `kinds`.

    Numbers count as arrays, unless an Equinox module holds them.
    """

    def __init__(self, structure: Any, kinds: Sequence[type]) -> None:
        self.structure = structure
        is_setting = [False] * len(kinds)
        if "equinox" in sys.modules and any(issubclass(kind, _NUMBERS) for kind in kinds):
            is_module = instance_test("equinox", "Module")
            nodes = jax.tree.leaves(structure.unflatten([object()] * len(kinds)), is_module)
            is_setting = [is_module(node) for node in nodes for _ in jax.tree.leaves(node)]
        self._is_array = [
            issubclass(kind, _ARRAYS if flag else _ARRAYS + _NUMBERS)
            for kind, flag in zip(kinds, is_setting, strict=True)
        ]
        self._is_static = [not flag for flag in self._is_array]
        self._describers = list(map(_describer_of, itertools.compress(kinds, self._is_array)))

    def arrays(self, leaves: Sequence[Any]) -> list[Any]:
        return list(itertools.compress(leaves, self._is_array))

    def skeleton(self, leaves: Sequence[Any]) -> Skeleton:
        pairs = zip(leaves, self._is_array, strict=True)
        statics = tuple(None if flag else Static(leaf, type(leaf)) for leaf, flag in pairs)
        return Skeleton(self.structure, statics)

    def signature(self, leaves: Sequence[Any]) -> Hashable:
        """Trees with equal signatures have equal skeletons, and arrays of equal types."""
        types = map(operator.call, self._describers, itertools.compress(leaves, self._is_array))
        return self, *itertools.compress(leaves, self._is_static), *types


def type_of(array: Any) -> Any:
    return jax.typeof(array._stored if is_deferred(array) else array)


def _describer_of(kind: type) -> Callable[[Any], Hashable]:
    """What tells the types of such arrays apart. At each call, `type_of` would take too long."""
    if issubclass(kind, DeferredTable):
        return operator.attrgetter("_stored.aval")
    if kind is np.ndarray:
        return operator.attrgetter("shape", "dtype")
    return operator.attrgetter("aval") if issubclass(kind, jax.Array) else jax.typeof


def taken_apart(tree: Any) -> tuple[list[Any], Skeleton]:
    """The arrays of `tree`, and the rest."""
    leaves, structure = jax.tree.flatten(tree, is_deferred)
    pattern = Pattern(structure, list(map(type, leaves)))
    return pattern.arrays(leaves), pattern.skeleton(leaves)


class ArgumentSet(NamedTuple):
    """Some arguments, as `static_argnums` and `static_argnames` choose them."""

    positions: frozenset[int]
    names: frozenset[str]

    @classmethod
    def of(cls, fun: Callable[..., Any], numbers: Any, names: Any) -> "ArgumentSet":
        """As in `jax.jit`, either list implies the other if that is not given."""
        parameters = parameter_names(fun)
        positions = [numbers] if isinstance(numbers, int) else list(numbers or ())
        keywords = [names] if isinstance(names, str) else list(names or ())
        if numbers is None:
            positions = [parameters.index(name) for name in keywords if name in parameters]
        if names is None:
            keywords = [parameters[n] for n in positions if -len(parameters) <= n < len(parameters)]
        return cls(frozenset(positions), frozenset(keywords))

    def flags(
        self, num_args: int, keywords: Iterable[str]
    ) -> tuple[tuple[bool, ...], dict[str, bool]]:
        """A prefix of `(args, kwargs)`."""
        has = lambda position: position in self.positions or position - num_args in self.positions
        return tuple(map(has, range(num_args))), {name: name in self.names for name in keywords}


def parameter_names(fun: Callable[..., Any]) -> list[str]:
    """The names of the positional parameters, if `fun` tells them."""
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]


def name_of(fun: Callable[..., Any], path: Any) -> str:
    """What a user calls the leaf at a path into `(args, kwargs)`, such as `params['table']`."""
    kind, argument, *rest = path
    if kind.idx:
        return argument.key + keystr(tuple(rest))
    names = parameter_names(fun)
    name = names[argument.idx] if argument.idx < len(names) else f"args[{argument.idx}]"
    return name + keystr(tuple(rest))


class Call:
    """The arguments of one call, which runs inside a `with` of it.

    Each NNX object is given as its state, and changed in place. `patterns` holds those of the
    function's earlier calls, so that a call like one of those runs little Python for each leaf.
    """

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        static: ArgumentSet,
        patterns: dict[Hashable, Pattern],
    ) -> None:
        self.num_args = len(args)
        self.keywords = kwargs.keys()
        tree = args, kwargs
        if static.positions or static.names:
            tree = _with_statics(args, kwargs, static)

        self._contexts: contextlib.ExitStack | None = None
        self.graph: Any = None
        leaves, structure = jax.tree.flatten(tree, _is_whole)
        kinds = tuple(map(type, leaves))
        if any(map(_is_of_nnx, set(kinds))):
            leaves, structure = jax.tree.flatten(self._with_states(leaves, structure), is_deferred)
            kinds = tuple(map(type, leaves))

        pattern = patterns.get((structure, kinds))
        if pattern is None:
            pattern = patterns[structure, kinds] = Pattern(structure, kinds)
        self._pattern = pattern
        self._leaves = leaves
        self.arrays = pattern.arrays(leaves)

    @functools.cached_property
    def skeleton(self) -> Skeleton:
        return self._pattern.skeleton(self._leaves)

    @property
    def signature(self) -> Hashable:
        """Calls with equal signatures can run one program. It is quick to make and to compare."""
        return self._pattern.signature(self._leaves), self.graph

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *error: Any) -> None:
        if self._contexts:
            self._contexts.close()

    def _with_states(self, nodes: list[Any], structure: Any) -> Any:
        places = tuple(place for place, node in enumerate(nodes) if _is_nnx(node))
        if places:
            self._contexts = contextlib.ExitStack()
            self._contexts.enter_context(sys.modules["flax.nnx"].update_context(__name__))
            graph, states = _split([nodes[place] for place in places])
            self.graph = graph, structure, places
            for number, place in enumerate(places):
                nodes[place] = states.get(number, {})
        return structure.unflatten(nodes)

    def run(self, fun: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, Any]:
        """The result of `fun` on other arrays, and the NNX objects after it, split."""
        tree = self.skeleton.filled(arrays)
        objects: list[Any] = []
        if self.graph:
            graph, structure, places = self.graph
            nodes = structure.flatten_up_to(tree)
            states = {number: nodes[place] for number, place in enumerate(places)}
            objects = _merged(graph, sys.modules["flax.nnx"].State(states), is_inside=True)
            for place, new in zip(places, objects, strict=True):
                nodes[place] = new
            tree = structure.unflatten(nodes)

        shown = lambda value: value.value if isinstance(value, Static) else value
        result = fun(*map(shown, tree[0]), **{name: shown(x) for name, x in tree[1].items()})
        if not objects:
            return result, None
        # Those in the result go with the arguments, of which they may be parts.
        returned, with_others = partition(result, _is_nnx, _is_whole)
        numbers = map(_Returned, range(len(returned)))
        return with_others(numbers), _split([*returned, *objects])

    def finished(self, result: Any, split: Any) -> Any:
        """What the caller gets, once the NNX arguments have been changed as they were inside."""
        if split is None:
            return result
        graph, state = split
        objects = _merged(graph, state, is_inside=False)
        given = lambda x: objects[x.number] if isinstance(x, _Returned) else x
        return jax.tree.map(given, result, is_leaf=_is_whole)


def _with_statics(args: Sequence[Any], kwargs: dict[str, Any], static: ArgumentSet) -> Any:
    hidden = lambda is_static, value: Static(value, type(value)) if is_static else value
    of_args, of_kwargs = static.flags(len(args), kwargs)
    keywords = {name: hidden(of_kwargs[name], value) for name, value in kwargs.items()}
    return tuple(map(hidden, of_args, args)), keywords


@dataclasses.dataclass(frozen=True)
class _Returned:
    number: int


def _split(objects: list[Any]) -> tuple[Any, Any]:
    with sys.modules["flax.nnx"].split_context(__name__) as context:
        return context.split(objects)


def _merged(graph: Any, state: Any, is_inside: bool) -> list[Any]:
    nnx = sys.modules["flax.nnx"]
    with nnx.merge_context(__name__, is_inside) as context:
        if is_inside:
            return context.merge(graph, state)
        # `merge` would copy each variable by `jax.tree.map`, which brings its table up to date.
        return context.unflatten(graph, nnx.to_flat_state(state))


def _is_nnx(node: Any) -> bool:
    """An `nnx.State` is the functional form of a model, and is a pytree as under `jax.jit`."""
    kind: Any = type(node)
    return _is_of_nnx(kind) and not isinstance(node, sys.modules["flax.nnx"].State)


@functools.lru_cache(maxsize=1024)
def _is_of_nnx(kind: type) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(kind, nnx.Pytree | nnx.Variable | nnx.State)


def _is_whole(node: Any) -> bool:
    kind: Any = type(node)
    return kind is DeferredTable or _is_of_nnx(kind)

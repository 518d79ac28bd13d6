"""What other libraries tell a wrapped array only through the call stack.

There are two such questions, and a `ComponentArray` `p` needs both answers to keep its names right.

Which operator is calling? In `array * p`, JAX asks `p` for `__jax_array__`, exactly as it does in
`jnp.sum(p)`. The product should keep the names and the sum should not, and only the caller's frame
tells the two apart.

Has a transform moved my axes? `jax.vmap(f, out_axes=1)` over 3 examples turns a leaf of shape
`(3,)` into one of shape `(3, 3)`, and so does `out_axes=0`. The pytree is rebuilt around that leaf,
and is not told which it was. The transform's local variables know, so a rule reads those. To add a
transform, write a rule and a probe, and list them in `_RULES` and `_PROBES`.

Results depend on these answers, and a library may rename its private functions at any release. So
the first time that a library calls, a probe checks that it is still recognised, and warns if not.
"""

import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.api_util import flatten_axes

# These modules only pass a request on, so they are never the caller.
_GO_BETWEENS = (
    jax.tree_util.tree_map.__globals__["__name__"],
    jax.tree.map.__globals__["__name__"],
)


def caller() -> FrameType | None:
    """The nearest frame outside this package and JAX's pytree functions."""
    frame = inspect.currentframe()
    while frame is not None:
        module = module_of(frame)
        if module not in _GO_BETWEENS and not module.startswith("jaxonehot."):
            break
        frame = frame.f_back
    return frame


def stacklevel_of_caller() -> int:
    """For `warnings.warn`, the level of `caller()`, however many of our own calls lie between."""
    outside = caller()
    frame = inspect.currentframe()
    level = 0
    while frame is not None and frame is not outside:
        frame = frame.f_back
        level += 1
    return level


def module_of(frame: FrameType | None) -> str:
    """The name of the module whose code runs in `frame`."""
    if frame is None:
        return ""
    return frame.f_globals.get("__name__", "")


def package_of(frame: FrameType | None) -> str:
    """The name of the top-level package whose code runs in `frame`."""
    return module_of(frame).partition(".")[0]


def calling_package(depth: int) -> str:
    """The package `depth` calls above the function that asks."""
    return package_of(sys._getframe(depth + 1))


@functools.cache
def self_check(probe: Callable[..., bool], *args: str, consequence: str) -> None:
    """Run `probe(*args)` once, and warn of the `consequence` unless it returns True."""
    # JAX keeps its trace, mesh and settings for each thread, so a new one is free of the caller's.
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(probe, *args)
    if outcome.exception() is None and outcome.result():
        return
    warnings.warn(
        f"jaxonehot does not know the insides of a library as it is installed, so {consequence} "
        "Upgrade jaxonehot, or go back to an earlier release of that library.",
        RuntimeWarning,
        stacklevel=2,
    )


# Which operator is calling.


def caller_is_jax_operator() -> bool:
    """Whether the caller is an operator of `jax.Array`, as in `array * p`.

    Such an operator unwraps anything with a `__jax_array__`, and defers to the reflected operator
    of anything without. Functions such as `jnp.sum` need the method, so it is hidden only here.
    """
    frame = caller()
    if _is_jax_operator(frame):
        return True
    if package_of(frame) == "jax":
        consequence = "JAX's `array * p` drops the names. Write `p * array`."
        self_check(_sees_jax_operators, consequence=consequence)
    return False


def pandas_operand() -> Any:
    """The Series or DataFrame whose operator is the caller, as in `series * p`, or else None."""
    return _pandas_operand(_checked_for_pandas(caller()))


def pandas_factor() -> Any:
    """The Series or DataFrame whose product is the caller, as in `table @ p`, or else None."""
    return _pandas_factor(_checked_for_pandas(caller()))


def is_pandas_update() -> bool:
    """Whether that operator works in place, as in `series *= p`, and so cannot defer to `p`."""
    frame = caller()
    outer = frame and frame.f_back
    return outer is not None and outer.f_code.co_name == "_inplace_method"


def _is_jax_operator(frame: FrameType | None) -> bool:
    return module_of(frame).endswith("numpy.array_methods")


def _pandas_operand(frame: FrameType | None) -> Any:
    if frame is None or package_of(frame) != "pandas":
        return None
    return frame.f_locals.get("self")


def _pandas_factor(frame: FrameType | None) -> Any:
    if frame is None or frame.f_code.co_name != "dot":
        return None
    return _pandas_operand(frame)


def _checked_for_pandas(frame: FrameType | None) -> FrameType | None:
    if package_of(frame) == "pandas":
        consequence = "pandas' `series * p` and `table @ p` go by position, not by label."
        self_check(_sees_pandas_operators, consequence=consequence)
    return frame


class _ProbeOperand:
    """Takes a product over only if it recognises the operator that asks."""

    was_deferred_to = False

    @property
    def __jax_array__(self) -> Callable[[], float] | None:
        return None if _is_jax_operator(caller()) else float

    @property
    def __pandas_priority__(self) -> int | None:
        return None if _pandas_operand(caller()) is None else sys.maxsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array([_pandas_factor(caller()) is not None])

    def __rmul__(self, other: Any) -> Any:
        self.was_deferred_to = True
        return other


def _sees_jax_operators() -> bool:
    operand = _ProbeOperand()
    jax.eval_shape(lambda x: x * operand, 1.0)
    return operand.was_deferred_to


def _sees_pandas_operators() -> bool:
    series = sys.modules["pandas"].Series([1.0])
    return series * _ProbeOperand() is series and bool(series @ _ProbeOperand())


# Whether a transform has moved an axis.


class RebuiltNode(NamedTuple):
    """A pytree node of one leaf, which is being rebuilt.

    Attributes:
        leaf: The array that it is to hold.
        rank: How many of the leaf's last axes should be the node's own.
        is_like: Whether another node is of the same kind.
    """

    leaf: Any
    rank: int
    is_like: Callable[[Any], bool]


Locals = Mapping[str, Any]
FrameCheck = Callable[[RebuiltNode, Locals, Locals], bool]
"""Takes the variables of the function that rebuilds the node, then those of its caller."""


_CONSEQUENCE = "`{}` may leave names on the wrong axis of a square result. Keep new axes in front."


def caller_moved_axes(node: RebuiltNode) -> bool:
    """Whether the caller is a transform that has put a new axis among the node's own."""
    frame = caller()
    package = package_of(frame)
    for name, (module, _) in _PROBES.items():
        if module.partition(".")[0] == package and module in sys.modules:
            self_check(sees, name, consequence=_CONSEQUENCE.format(name))
    return _moved_axes(frame, node)


def _moved_axes(frame: FrameType | None, node: RebuiltNode) -> bool:
    if frame is None or frame.f_back is None:
        return False
    rule = _RULES.get((package_of(frame), frame.f_code.co_name))
    if rule is None:
        return False
    try:
        return rule(node, frame.f_locals, frame.f_back.f_locals)
    except (AttributeError, KeyError, TypeError, ValueError):
        # Another function called the same helper, or a variable has changed and the probe warned.
        return False


def _is_among_own(node: RebuiltNode, axis: Any) -> bool:
    ndim = len(node.leaf.shape)
    return type(axis) is int and axis % ndim >= ndim - node.rank


def _by_identity(node: RebuiltNode, leaves: Iterable[Any], axes: Iterable[Any]) -> bool:
    """Find the node's leaf among a transform's results, and judge the axis that goes with it."""
    for leaf, axis in zip(leaves, axes, strict=True):
        if leaf is node.leaf:
            return _is_among_own(node, axis)
    return False


def _vmap(node: RebuiltNode, local: Locals, outer: Locals) -> bool:
    structure = local["out_tree"]
    if callable(structure):  # Before JAX 0.12.2 it is a thunk.
        structure = structure()
    axes = flatten_axes("vmap out_axes", structure, local["out_axes"])
    return _by_identity(node, local["out_flat"], axes)


def _pmap(node: RebuiltNode, local: Locals, outer: Locals) -> bool:
    return _by_identity(node, local["out_flat"], local["out_axes_flat"])


def _jacobian(node: RebuiltNode, local: Locals, outer: Locals) -> bool:
    """The axes of a plain input come last, behind those of the output."""
    outputs = jax.tree.leaves(local["y"], is_leaf=node.is_like)
    inputs = jax.tree.leaves(local["example_args"], is_leaf=node.is_like)
    plain = [x for x in inputs if getattr(x, "ndim", 0) and not node.is_like(x)]
    ends_as_an_input = any(x.shape[-1] == node.leaf.shape[-1] for x in plain)
    return ends_as_an_input and any(map(node.is_like, outputs))


def _equinox(node: RebuiltNode, local: Locals, outer: Locals) -> bool:
    """Both filtered maps end by combining the mapped results with the others."""
    if "pmapd" not in outer:
        leaves = jax.tree.leaves(outer["vmapd"])
        return _by_identity(node, leaves, jax.tree.leaves(outer["out_axes"]))
    # `filter_pmap` has a tree for each axis, from the most negative to the most positive.
    for axis, tree in enumerate(outer["pmapd"], start=-len(outer["pmapd"]) // 2):
        if any(leaf is node.leaf for leaf in jax.tree.leaves(tree)):
            return _is_among_own(node, axis)
    return False


def _linen_scan(node: RebuiltNode, local: Locals, outer: Locals) -> bool:
    return _is_among_own(node, local["ax"])


def _nnx_graph_scan(node: RebuiltNode, local: Locals, outer: Locals) -> bool:
    is_scan = "scan_fn" in outer
    return is_scan and _by_identity(node, local["leaves_out"], local["leaf_prefixes"])


def _nnx_tree_scan(node: RebuiltNode, local: Locals, outer: Locals) -> bool:
    is_scan = "move_fn" in outer
    return is_scan and _by_identity(node, local["out_leaves"], local["prefix_leaves"])


_RULES: dict[tuple[str, str], FrameCheck] = {
    ("jax", "vmap_f"): _vmap,
    ("jax", "_fun"): _pmap,
    ("jax", "jacfun"): _jacobian,
    ("equinox", "combine"): _equinox,
    ("flax", "transpose_from_front"): _linen_scan,
    ("flax", "from_tree"): _nnx_graph_scan,
    ("flax", "broadcast_prefix_map"): _nnx_tree_scan,
}


# The probes, which run each transform on a small node to see that its rule still works.


@dataclasses.dataclass(eq=False)
class _ProbeWitness:
    saw_a_move: bool = False


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class _ProbeVector:
    """A node with one axis of its own, which tells its witness when a rule sees that axis move."""

    witness: _ProbeWitness
    leaf: Any

    def tree_flatten(self) -> tuple[tuple[Any], _ProbeWitness]:
        return (self.leaf,), self.witness

    @classmethod
    def tree_unflatten(cls, witness: _ProbeWitness, children: Any) -> "_ProbeVector":
        (leaf,) = children
        node = RebuiltNode(leaf, 1, lambda other: isinstance(other, cls))
        if len(getattr(leaf, "shape", ())) > 1 and _moved_axes(caller(), node):
            witness.saw_a_move = True
        return cls(witness, leaf)


def _scanned(f: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda carry, x: (carry, f(x))


def _probe_linen(linen: Any, f: Callable[[Any], Any], x: Any) -> Any:
    scan = linen.scan(lambda module, carry, x: _scanned(f)(carry, x), out_axes=1)
    module = type("Empty", (linen.Module,), {})()
    return linen.apply(lambda module: scan(module, 0, x), module)({})


def _probe_nnx(nnx: Any, f: Callable[[Any], Any], x: Any, *, graph: bool) -> Any:
    return nnx.scan(_scanned(f), out_axes=(nnx.Carry, 1), graph=graph)(0, x)


def _probe_pmap(pmap: Callable[..., Any], f: Callable[[Any], Any], x: Any) -> Any:
    return pmap(f, out_axes=1, devices=jax.local_devices()[:1])(x)


# Each probe takes its module, a function and an array, and maps with the new axis last.
_PROBES: dict[str, tuple[str, Callable[..., Any]]] = {
    "jax.vmap": ("jax", lambda jax, f, x: jax.vmap(f, out_axes=1)(x)),
    "jax.pmap": ("jax", lambda jax, f, x: _probe_pmap(jax.pmap, f, x)),
    "jax.jacfwd": ("jax", lambda jax, f, x: jax.jacfwd(f)(x[0])),
    "jax.jacrev": ("jax", lambda jax, f, x: jax.jacrev(f)(x[0])),
    "equinox.filter_vmap": ("equinox", lambda eqx, f, x: eqx.filter_vmap(f, out_axes=1)(x)),
    "equinox.filter_pmap": ("equinox", lambda eqx, f, x: _probe_pmap(eqx.filter_pmap, f, x)),
    "linen.scan": ("flax.linen", _probe_linen),
    "nnx.scan(graph=True)": ("flax.nnx", functools.partial(_probe_nnx, graph=True)),
    "nnx.scan(graph=False)": ("flax.nnx", functools.partial(_probe_nnx, graph=False)),
}


def sees(name: str) -> bool:
    """Whether a rule notices when the transform of this name moves an axis."""
    module, probe = _PROBES[name]
    witness = _ProbeWitness()
    run = functools.partial(probe, sys.modules[module], lambda x: _ProbeVector(witness, x))
    jax.eval_shape(run, np.ones((1, 2), np.float32))
    return witness.saw_a_move

"""The named vector."""

import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import indexing, labelled, paths, storage
from jaxonehot._components.base import OPERANDS, NamedVector, flatten, hold
from jaxonehot._components.layout import Layout, Name
from jaxonehot._components.matching import require_alike
from jaxonehot._components.packing import as_jax_array, pack
from jaxonehot._components.patterns import Matcher
from jaxonehot._components.printing import vector_repr
from jaxonehot._components.stretches import matmul, sharded_like
from jaxonehot._components.trees import put_together, take_apart
from jaxonehot._components.updates import At
from jaxonehot._components.values import lined_up
from jaxonehot._jaxpr.call_stack import calling_package


class ComponentArray(NamedVector, rank=1):
    """One flat vector whose stretches have names and shapes.

    It is a pytree with a single leaf, `data`, so a solver or an optimizer sees one array. The
    names lie along the last axis; any axes before it are batch axes. Operators are those of
    `data`, and keep the names.

    Args:
        mapping: Components by name. They come before the keywords.
        **components: Arrays, numbers, lists of numbers, or nested containers of those. They keep
            the order given, and are promoted to one dtype. If that would change a value, the
            error names the component.

    >>> p = joh.ComponentArray(rate=0.5, layer={"w": jnp.eye(2), "b": [3, 4]})
    >>> p.data.tolist()
    [0.5, 1.0, 0.0, 0.0, 1.0, 3.0, 4.0]
    >>> (2 * p).layer.b.tolist()
    [6.0, 8.0]
    >>> jax.grad(lambda p: p.rate * p.layer.b.sum())(p)
    ComponentArray(float32[7]
      rate     ()      7.
      layer.w  (2, 2)  [0. 0. 0. 0.]
      layer.b  (2,)    [0.5 0.5]
    )
    """

    def __init__(self, mapping: Any = None, /, **components: Any) -> None:
        if mapping is not None and not isinstance(mapping, Mapping | ComponentArray):
            raise TypeError(
                f"ComponentArray needs a mapping or keywords, got a {type(mapping).__name__}. For "
                "another pytree use `ComponentArray.from_tree`; to name an array, `p.with_data`."
            )
        given = {} if mapping is None else dict(mapping)
        if repeated := [name for name in components if name in given]:
            raise ValueError(f"The name {repeated[0]!r} is repeated. To replace it use `.at`.")
        tree = given | components
        layout, arrays = take_apart(tree, may_be_array=lambda path: True)
        hold(self, ((pack(arrays),), (layout,)))

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        """Flatten any pytree of numbers, such as the parameters of a Flax or Equinox model.

        Keys and fields become names, and the items of a list or tuple are read by number. Dicts
        keep their order, which `jax.tree.leaves` would sort.

        >>> p = joh.ComponentArray.from_tree({"layers": [{"w": 1.0}, {"w": 2.0}]})
        >>> float(p.layers[1].w)
        2.0
        """
        layout, arrays = take_apart(tree, may_be_array=lambda path: False)
        return cls._wrap(pack(arrays), (layout,))

    def to_tree(self) -> Any:
        """The tree that this was built from, with the present values, all in the vector's dtype.

        >>> joh.ComponentArray.from_tree((1.0, {"b": 2.0})).to_tree()
        (Array(1., dtype=float32), {'b': Array(2., dtype=float32)})
        """
        return put_together(self._layout, indexing.arrays(self))

    def with_data(self, data: Any) -> Self:
        """The same names on other values.

        Args:
            data: An array whose last axis is as long as the vector. Or a `ComponentArray` or a
                tree with the same names and shapes in any order, which is matched by name.
                So is a Series or a data frame that carries this vector's `labels()`.

        >>> p = joh.ComponentArray(a=0.0, b=0.0)
        >>> float(p.with_data([1.0, 2.0]).b), float(p.with_data({"b": 1.0, "a": 2.0}).b)
        (2.0, 1.0)
        """
        layout = self._layout
        data = as_jax_array(lined_up(layout, data), "The data")
        if data.shape[-1:] != (layout.size,):
            raise ValueError(
                f"The names cover {layout.size} elements, so the data's last axis must be "
                f"as long. Got shape {data.shape}."
            )
        return self._like(data)

    def keys(self) -> list[Name]:
        """The top-level names, in order."""
        return list(self._layout.names)

    def labels(self) -> list[str]:
        """A label for each flat position. Each is also a key.

        >>> joh.ComponentArray(a=1.0, b={"w": jnp.ones((1, 2))}).labels()
        ['a', 'b.w[0,0]', 'b.w[0,1]']
        """
        return self._layout.labels()

    def map(self, f: Callable[..., Any], *others: Any) -> Self:
        """The same names on `f(data, *others)`. `f` is called once, and must keep the shape.

        >>> joh.ComponentArray(a=4.0, b=9.0).map(jnp.sqrt).data.tolist()
        [2.0, 3.0]
        """
        data = self._checked()
        result = jnp.asarray(f(data, *(self._operand(other) for other in others)))
        if result.shape != data.shape:
            raise ValueError(
                f"`map` needs a function that keeps the shape {data.shape}, got {result.shape}. "
                "For a plain result, call the function on `.data`."
            )
        return self._like(sharded_like(result, data))

    def mask(self, *patterns: str) -> Self:
        """A boolean vector with these names, True in the components that any pattern matches.

        A pattern is a path, in which `*` stands for any text and `?` for one character. It covers
        everything below what it matches. One that matches nothing raises.

        >>> p = joh.ComponentArray(l1={"w": [1, 2], "b": 3}, l10={"w": 4})
        >>> p.mask("l1").data.tolist(), p.mask("*.w").data.tolist()
        ([True, True, True, False], [True, True, False, True])
        """
        chosen = np.zeros(self._layout.size, bool)
        matcher = Matcher(self._layout)
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"A pattern is a string, got {pattern!r}. Try `mask(*patterns)`.")
            for start, stop in matcher.stretches(pattern):
                chosen[start:stop] = True
        mask = self._like(jnp.asarray(chosen))
        vars(mask)["_flags"] = chosen  # Under `jit` the data is traced, and `p[mask]` needs values.
        return mask

    @property
    def at(self) -> At:
        """Changed copies, as with `jax.Array.at`: by name, list of names, mask or position.

        >>> p = joh.ComponentArray(a=1.0, b=[2.0, 3.0])
        >>> p.at["b"].add(10).at["a"].set(0).data.tolist()
        [0.0, 12.0, 13.0]
        """
        return At(self)

    def __getitem__(self, key: Any) -> Any:
        return indexing.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(f"A ComponentArray is immutable. Use `p = p.at[{key!r}].set(value)`.")

    def __getattr__(self, name: str) -> Any:
        if name in ("_data", "_layouts"):  # They are not set yet.
            raise AttributeError(name)
        if name in _OWN_NAMES:  # A property failed, as `sharding` does under `jit`.
            return object.__getattribute__(self, name)
        (layout,) = self._layouts
        if name in layout.first_steps:
            return indexing.component(self, name)
        if name.startswith(storage.KEY_PREFIX) and name == storage.leaf_name(layout):
            return self._data
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(layout.unknown(name) + _borrowed(name))

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            if name in _OWN_NAMES and name in self._layout.first_steps:
                if name in _YIELDING_NAMES:
                    return indexing.component(self, name)
                _warn_of_shadowing(name, calling_package(depth=1))
            return object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *filter(str.isidentifier, self._layout.first_steps)})

    def _ipython_key_completions_(self) -> list[str]:
        return [entry.path for entry in self._layout.entries()]

    def __contains__(self, name: Name) -> bool:
        return paths.find(self._layout, str(name)) is not None

    def __len__(self) -> int:
        return len(self._layout.names if self._layout.numbered else self._data)

    def __iter__(self) -> Iterator[Any]:
        return (
            self[k] for k in (self._layout.names if self._layout.numbered else range(len(self)))
        )

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, ComponentArray):
            require_alike(self._layout, other._layout)
            return matmul(self._checked(), other._unbatched("The right operand of `@`"))
        if not isinstance(other, OPERANDS):
            summed = labelled.axis_labels(other)[:1]
            return self._handed_to(other, summed, operator.matmul)
        product = matmul(self._checked(), other)
        return self._named_product(product) if _is_square(other) else product

    def __rmatmul__(self, other: Any) -> Any:
        if not isinstance(other, OPERANDS):
            return NotImplemented
        data = self._checked()
        product = matmul(other, data)
        # With batch axes it is the last of those that is summed over, and the names stay.
        return self._named_product(product) if data.ndim > 1 or _is_square(other) else product

    def _named_product(self, product: jax.Array) -> Self:
        is_alike = product.shape == self._data.shape
        return self._like(sharded_like(product, self._data) if is_alike else product)

    def __repr__(self) -> str:
        return vector_repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return storage.pickled(self)


def _warn_of_shadowing(name: str, package: str) -> None:
    if package not in ("jax", "jaxlib", "jaxonehot", "numpy"):
        warnings.warn(
            f"`.{name}` is the ComponentArray's own attribute, not its component {name!r}. Read "
            f"the component as `p[{name!r}]`, and the plain vector as `jnp.asarray(p)`.",
            stacklevel=3,
        )


def _borrowed(name: str) -> str:
    """The way to an attribute that an array or a dict would have."""
    if hasattr(jax.Array, name):
        return f" For the flat vector's, use `p.data.{name}`."
    return f" For a dict's, use `dict(p).{name}`." if name in ("items", "values", "get") else ""


def _is_square(matrix: Any) -> bool:
    return np.ndim(matrix) > 1 and matrix.shape[-1] == matrix.shape[-2]


def _flatten_with_keys(p: ComponentArray) -> tuple[tuple[tuple[Any, Any]], tuple[Layout, ...]]:
    return ((jax.tree_util.GetAttrKey(storage.leaf_name(p._layout)), p._data),), p._layouts


# These are common names for a parameter, so a component wins over the method.
_YIELDING_NAMES = frozenset({"mean", "std", "var"})
_OWN_NAMES = frozenset(name for name in dir(ComponentArray) if not name.startswith("_"))
jax.tree_util.register_pytree_with_keys(
    ComponentArray, _flatten_with_keys, ComponentArray._unflatten, flatten
)

"""`ComponentArray`, the named vector, and the concatenation of several."""

import itertools
import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import storage
from jaxonehot._components.base import (
    OPERANDS,
    SHOWN_ROWS,
    SHOWN_VALUES,
    NamedVector,
    describe_leaf,
    get_flattened,
    is_readable,
    set_flattened,
)
from jaxonehot._components.flat_arrays import (
    as_jax_array,
    matmul,
    pack,
    promote,
    sharded_like,
    unsharded,
)
from jaxonehot._components.indexing import AtIndexer, get_item, leaf_arrays, read_component
from jaxonehot._components.layout import (
    Entry,
    Layout,
    Name,
    find_component,
    path_steps,
    pattern_mask,
)
from jaxonehot._components.matching import foreign_labels, is_alike, require_alike
from jaxonehot._components.trees import flatten_tree, lined_up, unflatten_tree
from jaxonehot._jaxpr.call_stack import calling_package


class ComponentArray(NamedVector, rank=1):
    """One flat vector whose slices have names and shapes.

    It is a pytree with a single leaf, `data`, so a solver or an optimizer sees one array. The
    names lie along the last axis; any axes before it are batch axes. Operators are those of
    `data`, with its dtypes, and keep the names, the device and the sharding. `@` keeps the names
    for a square matrix, and otherwise gives a plain array. `jnp` and NumPy functions check no
    names, and always give plain arrays.

    If a transform puts a new axis behind the names, using them raises, and `.data` has the values.
    That holds for `out_axes=1` in `vmap`, `pmap`, their Equinox forms and Flax's `scan`, and for
    `jax.jacobian` of a named output, even if the result is square. But a square batch is not
    checked when you transpose it with `jax.tree.map`, map it with `in_axes=1`, or pass it to a
    function that `jit` has already compiled for that shape. If a release of JAX, Equinox, Flax or
    pandas changes what these checks rely on, a `RuntimeWarning` says which one is lost.

    Args:
        mapping: Components by name. They come before the keywords.
        **components: Arrays, numbers, lists of numbers, or nested containers of those. They keep
            the order given, each flattened row-major, and a repeated name raises. They are
            promoted to one dtype. If that would change a value, as for 16,777,217 beside a
            float32, the error names the component. A traced one has no value to check, and so
            needs a dtype that always fits. NumPy's float64 becomes float32 unless x64 is on.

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
        layout, arrays = flatten_tree(tree, may_be_array=lambda path: True)
        set_flattened(self, ((pack(arrays),), (layout,)))

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        """Flatten any pytree or dataclass of numbers, such as the parameters of a model.

        Keys and fields become names, and the items of a list or tuple are read by number. Dicts
        keep their order, which `jax.tree.leaves` would sort.

        >>> p = joh.ComponentArray.from_tree({"layers": [{"w": 1.0}, {"w": 2.0}]})
        >>> float(p.layers[1].w)
        2.0
        """
        layout, arrays = flatten_tree(tree, may_be_array=lambda path: False)
        return cls._wrap(pack(arrays), (layout,))

    def to_tree(self) -> Any:
        """The tree that this was built from, with the present values, all in the vector's dtype.

        >>> joh.ComponentArray.from_tree((1.0, {"b": 2.0})).to_tree()
        (Array(1., dtype=float32), {'b': Array(2., dtype=float32)})
        """
        return unflatten_tree(self._layout, leaf_arrays(self))

    def with_data(self, data: Any) -> Self:
        """The same names on other values.

        Other libraries' arrays may carry labels: the index of a pandas Series, the columns of a
        pandas, Polars or Arrow table, the fields of a Polars struct, or the last coordinate of an
        xarray. They count here, and in `at`, `map`, operators and `@`:

        - This vector's `labels()`, in any order, are read by name. They may have a group's path in
          front, or be a `MultiIndex` that holds them as paths or in one level.
        - Labels of which none is ours, or in which each of ours is in its own position, are read by
          position.
        - Some of ours in other positions, or all of them on a table's rows, raise.

        With pandas on either side of an operator, the result is pandas'. Its methods, such as
        `s.add(p)`, go by position. `s += p` and `np.add(s, p)` raise if the order differs, so write
        `s + p`.

        Args:
            data: An array whose last axis is as long as the vector. Or a `ComponentArray` or a
                tree with the same names and shapes in any order, which is matched by name.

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

        Under `jit`, `p[mask]` works for a mask from this method or from outside, also after logical
        operators and after picking its components. A mask that is an argument of `jit`, or is made
        from traced values, picks an unknown number of elements, and so can only be written through.

        >>> p = joh.ComponentArray(l1={"w": [1, 2], "b": 3}, l10={"w": 4})
        >>> p.mask("l1").data.tolist(), p.mask("*.w").data.tolist()
        ([True, True, True, False], [True, True, False, True])
        """
        chosen = pattern_mask(self._layout, patterns)
        mask = self._like(jnp.asarray(chosen))
        # Under `jit` the data is traced, and `p[mask]` needs the values.
        vars(mask)["_known_mask"] = chosen
        return mask

    @property
    def at(self) -> AtIndexer:
        """Changed copies, as with `jax.Array.at`: by name, list of names, mask or position.

        `p.at[key]` has `set`, `add`, `subtract`, `multiply`, `divide`, `power`, `min`, `max`,
        `apply` and `get`. They compute in the wider dtype, and round once to the vector's. An
        integer that does not fit raises, but a traced one cannot be checked, and wraps round.

        Through a mask, the value is one number, one for each element of `p`, or, unless the mask is
        traced, one for each chosen element. A mask with batch axes picks from the whole batch at
        once, and a value that then fits both ways is read as one for each name, with a warning.

        A labelled value is read as by `with_data`, and may also carry just the selection's labels.
        For a single array, the labels of other components count as not ours.

        >>> p = joh.ComponentArray(a=1.0, b=[2.0, 3.0])
        >>> p.at["b"].add(10).at["a"].set(0).data.tolist()
        [0.0, 12.0, 13.0]
        """
        return AtIndexer(self)

    def __getitem__(self, key: Any) -> Any:
        """A component, a named subset, or some of the data. A wrong name raises with the nearest.

        - A path, such as `"layers[0].w"`, gives an array in its own shape, or a `ComponentArray`
          for a group. A label, such as `"w[0,1]"`, gives that element. If a name such as `"a.b"`
          repeats another's path, the name wins.
        - A list of paths gives a subset in that order, whose `keys()` are those strings. It reads
          like the vector that it came from, and a list within it keeps its numbers and order.
          `concatenate` gives subsets their vector's layout back if they make up all of it in its
          order, unless all of them came from pickles. Otherwise use `p.with_data(joined)`.
        - An integer, a slice or an index array indexes `data`. The names stay if only batch axes
          are indexed. But on a group that was a list it picks items, as `len` and iteration do, and
          there a traced number or an index array raises unless every item is a scalar.
        - A boolean `ComponentArray` or labelled Series gives the chosen elements as a plain array.

        A component is also an attribute. One called `mean`, `std` or `var` hides the method, which
        is then `ComponentArray.mean(p, 0)`. Any other attribute wins over a component of its name,
        with a warning: `p["data"]` is that component, and `jnp.asarray(p)` the vector.

        On an Explicit mesh, reading a component of a sharded vector gathers the vector.
        """
        return get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(f"A ComponentArray is immutable. Use `p = p.at[{key!r}].set(value)`.")

    def __getattr__(self, name: str) -> Any:
        if name in ("_data", "_layouts"):  # They are not set yet.
            raise AttributeError(name)
        if name in _OWN_NAMES:  # A property failed, as `sharding` does under `jit`.
            return object.__getattribute__(self, name)
        (layout,) = self._layouts
        if name in layout.first_steps:
            return read_component(self, name)
        # The leaf's key path names an attribute, and some libraries follow it with `getattr`.
        if name.startswith(storage.KEY_PREFIX) and name == storage.leaf_name(layout):
            return self._data
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(layout.unknown(name) + _attribute_hint(name))

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            """Settle a name that is both a component's and one of this class's own attributes."""
            if name in _OWN_NAMES and name in self._layout.first_steps:
                if name in _YIELDING_NAMES:
                    return read_component(self, name)
                _warn_of_shadowing(name, calling_package(depth=1))
            return object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *filter(str.isidentifier, self._layout.first_steps)})

    def _ipython_key_completions_(self) -> list[str]:
        return [entry.path for entry in self._layout.entries()]

    def __contains__(self, name: Name) -> bool:
        return find_component(self._layout, str(name)) is not None

    def __len__(self) -> int:
        return len(self._layout.names if self._layout.numbered else self._data)

    def __iter__(self) -> Iterator[Any]:
        keys = self._layout.names if self._layout.numbered else range(len(self))
        return (self[key] for key in keys)

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, ComponentArray):
            require_alike(self._layout, other._layout)
            return matmul(self._checked(), other._unbatched("The right operand of `@`"))
        if not isinstance(other, OPERANDS):
            summed = foreign_labels(other)[:1]
            return self._with_foreign(other, summed, operator.matmul)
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
        return _vector_repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return storage.pickled(self)


def _warn_of_shadowing(name: str, package: str) -> None:
    # These packages mean the array's attribute when they ask for `shape` or `dtype`.
    if package not in ("jax", "jaxlib", "jaxonehot", "numpy"):
        warnings.warn(
            f"`.{name}` is the ComponentArray's own attribute, not its component {name!r}. Read "
            f"the component as `p[{name!r}]`, and the plain vector as `jnp.asarray(p)`.",
            stacklevel=3,
        )


def _attribute_hint(name: str) -> str:
    """For an error message, the way to an attribute that an array or a dict would have."""
    if hasattr(jax.Array, name):
        return f" For the flat vector's, use `p.data.{name}`."
    return f" For a dict's, use `dict(p).{name}`." if name in ("items", "values", "get") else ""


def _is_square(matrix: Any) -> bool:
    return np.ndim(matrix) > 1 and matrix.shape[-1] == matrix.shape[-2]


def _vector_repr(p: ComponentArray) -> str:
    """A row for each of the first components: its path, its shape and its first values."""
    entries = list(itertools.islice(p._layout.leaves(), SHOWN_ROWS))
    path_width = max((len(entry.path) for entry in entries), default=0)
    shape_width = max((len(str(entry.layout.shape)) for entry in entries), default=0)
    lines = [f"ComponentArray({describe_leaf(p._data)}"]
    for entry in entries:
        values = _first_values(p._data, entry) if is_readable(p) else ""
        line = f"  {entry.path:{path_width}}  {entry.layout.shape!s:{shape_width}}  {values}"
        lines.append(line.rstrip())
    if hidden := sum(1 for _ in p._layout.leaves()) - len(entries):
        lines.append(f"  ... and {hidden:,} more")
    return "\n".join([*lines, ")"])


def _first_values(data: Any, entry: Entry) -> str:
    batch = data.shape[:-1]
    values = np.asarray(data)[..., entry.start : entry.stop]
    shown = np.asarray(values.flat[:SHOWN_VALUES])
    if not batch and not entry.layout.shape:
        return np.array2string(shown.reshape(()), precision=4)
    text = np.array2string(shown, precision=4, max_line_width=200)
    return f"{text[:-1]} ...]" if values.size > SHOWN_VALUES else text


def concatenate_components(parts: Iterable[ComponentArray], axis: int = 0) -> ComponentArray:
    """Join the names along the last axis, or join batches with equal names along another.

    >>> parts = [joh.ComponentArray(a=1.0), joh.ComponentArray(b=[2.0, 3.0])]
    >>> concatenate_components(parts).labels()
    ['a', 'b[0]', 'b[1]']
    """
    parts = list(parts)
    if not parts:
        raise ValueError("There is nothing to concatenate. Give at least one ComponentArray.")
    for i, part in enumerate(parts):
        if not isinstance(part, ComponentArray):
            raise TypeError(
                f"Part {i} is a {type(part).__name__}, not a ComponentArray. "
                "Give it a name first: `ComponentArray(name=part)`."
            )
    arrays = [part._checked() for part in parts]
    ndim = arrays[0].ndim
    if not -ndim <= axis < ndim:
        raise ValueError(f"There is no axis {axis} in a ComponentArray of shape {arrays[0].shape}.")
    axis %= ndim
    layouts = [part._layout for part in parts]
    if axis == ndim - 1:
        layout, arrays = _joined_layout(layouts), [unsharded(array) for array in arrays]
    else:
        layout = layouts[0]
        for other in layouts[1:]:
            require_alike(layout, other)
    if len({array.shape[:axis] + array.shape[axis + 1 :] for array in arrays}) > 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ValueError(f"The parts may differ only along axis {axis}, got shapes {shapes}.")
    labels = (", ".join(map(str, other.names[:4])) for other in layouts)
    values = promote(list(zip(labels, arrays, strict=True)))
    return ComponentArray._wrap(jnp.concatenate(values, axis), (layout,))


def _joined_layout(layouts: list[Layout]) -> Layout:
    """The layout with the members of all these, in order."""
    if not all(layout.is_group for layout in layouts):
        raise ValueError("A part is one bare array. Give it a name: `ComponentArray(name=part)`.")
    members = (zip(layout.names, layout.children, strict=True) for layout in layouts)
    sources = tuple(dict.fromkeys(source for layout in layouts for source in layout.sources))
    joined = Layout(members=itertools.chain.from_iterable(members), sources=sources)
    if not sources:
        return joined
    _refuse_repeats(joined)
    # Nested subsets that make up the vector they came from get its groups and containers back.
    return next((source for source in sources if is_alike(source, joined)), joined)


def _refuse_repeats(layout: Layout) -> None:
    """Raise for a component that comes once by its path, and once within its group or array."""
    arrays = [entry for entry in layout.leaves() if entry.layout.size]
    counts = Counter(path_steps(entry.path) for entry in arrays)
    shaped = {path_steps(entry.path) for entry in arrays if entry.layout.shape}
    for entry in arrays:
        key = path_steps(entry.path)
        if counts[key] > 1 or (key[:-1] in shaped and entry.path.endswith("]")):
            raise ValueError(f"The name {entry.path!r} is repeated. Give it in one part only.")


def _flatten_with_keys(p: ComponentArray) -> tuple[tuple[tuple[Any, Any]], tuple[Layout, ...]]:
    return ((jax.tree_util.GetAttrKey(storage.leaf_name(p._layout)), p._data),), p._layouts


# These are common names for a parameter, so a component wins over the method.
_YIELDING_NAMES = frozenset({"mean", "std", "var"})
_OWN_NAMES = frozenset(name for name in dir(ComponentArray) if not name.startswith("_"))
jax.tree_util.register_pytree_with_keys(
    ComponentArray, _flatten_with_keys, ComponentArray._unflatten, get_flattened
)

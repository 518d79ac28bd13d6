"""Recognising the objects of frameworks that are never imported here.

If a framework is not loaded, no argument can be one of its objects.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxonehot._core.trees import HasCompactForm


def instance_test(module: str, name: str) -> Callable[[Any], bool]:
    """A test for instances of the class `name` of `module`."""
    kind = getattr(sys.modules.get(module), name, ())
    return lambda x: isinstance(x, kind)


def holds_equinox_module(tree: Any) -> bool:
    is_module = instance_test("equinox", "Module")
    is_leaf = lambda node: is_module(node) or isinstance(node, HasCompactForm)
    return any(map(is_module, jax.tree.leaves(tree, is_leaf)))

"""Running one function on both back ends."""

import re
from unittest import mock

import jax

from jaxonehot._kernels.native import library


def handlers_in(lowered):
    """The core's handlers that a program calls, once XLA has dropped what is unused."""
    return set(re.findall(r'custom_call_target="jaxonehot_(\w+)"', lowered.compile().as_text()))


def natively(fun, *args, handlers=("update_rows",)):
    """`fun(*args)`, which must call exactly these handlers."""
    lowered = jax.jit(lambda *args: fun(*args)).lower(*args)
    assert handlers_in(lowered) == set(handlers)
    return lowered.compile()(*args)


def by_xla(fun, *args):
    with mock.patch.object(library, "loaded", lambda: None):
        return natively(fun, *args, handlers=())

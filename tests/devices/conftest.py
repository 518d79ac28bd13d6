import jax
import pytest
from jax.sharding import AxisType


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def make_mesh(request):
    """Makes a mesh of the given shape, with the axes "x" and "y"."""

    def make(*shape):
        return jax.make_mesh(shape, ("x", "y")[: len(shape)], (request.param,) * len(shape))

    return make

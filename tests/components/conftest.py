import numpy as np
import pytest

from jaxonehot import ComponentArray


@pytest.fixture
def p():
    """Eight elements that hold 1 to 8, so that a value shows where it came from."""
    weight = np.array([[2.0, 3.0], [4.0, 5.0]])
    return ComponentArray(rate=1.0, layer={"weight": weight, "bias": [6.0, 7.0]}, decay=8.0)

import pytest

from tests.kernels.cases import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]

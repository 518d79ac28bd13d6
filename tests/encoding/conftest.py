import gc

import pytest

from tests.encoding.forms import FORMS


@pytest.fixture(autouse=True)
def _quick_leak_checks():
    """The leak checker walks the heap after many a trace. Only this test's objects can leak."""
    gc.freeze()


@pytest.fixture(params=FORMS, scope="session")
def form(request):
    """An encoding of shape `(6, 7)`, and its dense array."""
    return FORMS[request.param]()


@pytest.fixture(params=["one-hot", "padded, weighted", "ragged, weighted"], scope="session")
def layout(request):
    """As `form`, with one example of each way to store the entries."""
    return FORMS[request.param]()

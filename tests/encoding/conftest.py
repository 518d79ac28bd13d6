import pytest

from tests.encoding.forms import FORMS


@pytest.fixture(params=["one-hot", "padded", "ragged, weighted", "view"], scope="session")
def form(request):
    """An encoding of shape `(6, 7)`, and its dense array."""
    return FORMS[request.param]()


@pytest.fixture(params=["padded, weighted", "ragged, weighted"], scope="session")
def layout(request):
    """As `form`, for the two ways to store entries. A `OneHot` is the first, with one id a bag."""
    return FORMS[request.param]()

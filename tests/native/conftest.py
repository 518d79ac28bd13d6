import pytest

from jaxonehot import native
from jaxonehot._kernels.native import library


@pytest.fixture(autouse=True, scope="package")
def _core_is_on():
    """These tests run wherever the core is built, even if the other tests have it turned off."""
    if library.path_if_built() is None:
        pytest.skip("needs the native core")
    was_on = library.is_wanted()
    native.set_enabled(True)
    assert native.is_active()
    yield
    native.set_enabled(was_on)

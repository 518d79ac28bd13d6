"""Finding the compiled core, and registering its handlers with XLA.

That is done on import, so that a saved executable finds them. A core that cannot be used says so
only when a program is compiled for a CPU, so a user of GPUs never hears of it.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
import warnings
from pathlib import Path

import jax

_FILE_NAME = "libjaxonehot.so"

_INTERFACE_VERSION = 4
"""The twin of `kInterfaceVersion` in `native/library.cc`."""

_HANDLERS = (
    "jaxonehot_pool",
    "jaxonehot_pool_packed",
    "jaxonehot_read_rows",
    "jaxonehot_write_rows",
    "jaxonehot_update_rows",
    "jaxonehot_compute_rows",
)

_NEWEST_TESTED_FFI = (0, 6)
"""The version of XLA's interface in the newest jaxlib that is known to take the core's handlers."""

_LOAD_ERRORS = (OSError, RuntimeError, AttributeError)

_is_switched_on = os.environ.get("JAXONEHOT_NATIVE") != "0"


class Library:
    """The loaded core. It raises `OSError` or `RuntimeError` if this process cannot use it."""

    def __init__(self, path: Path) -> None:
        self._core = ctypes.CDLL(str(path))
        if self._core.jaxonehot_interface_version() != _INTERFACE_VERSION:
            raise RuntimeError("it was built from another version of jaxonehot")

        # A handler that is newer than jaxlib would keep the whole CPU backend from starting.
        major, minor = ffi_version_of_jaxlib()
        if self._core.jaxonehot_ffi_major() != major or self._core.jaxonehot_ffi_minor() > minor:
            raise RuntimeError("it was built for another version of jaxlib")

        # So might one that is too old. Once the backend runs, XLA refuses such a one on the spot.
        if (major, minor) > _NEWEST_TESTED_FFI:
            jax.devices("cpu")
        for name in _HANDLERS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(self._core, name)))

        self.instruction_set = self._text("jaxonehot_instruction_set")
        names = self._text("jaxonehot_op_names").split()
        self.op_numbers = {name: number for number, name in enumerate(names)}

    def _text(self, name: str) -> str:
        function = getattr(self._core, name)
        function.restype = ctypes.c_char_p
        return function().decode()

    def use_huge_pages(self, address: int, size: int) -> int:
        """Move `size` bytes into huge pages. Gives 0, or the system's number for the error."""
        return self._core.jaxonehot_use_huge_pages(ctypes.c_void_p(address), ctypes.c_size_t(size))


def ffi_version_of_jaxlib() -> tuple[int, int]:
    """The version of XLA's interface for handlers. Only jaxlib's header states it."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    numbers = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    if len(numbers) != 2:
        raise RuntimeError("this jaxlib does not say which handlers it takes")
    return int(numbers["MAJOR"]), int(numbers["MINOR"])


@functools.cache
def path_if_built() -> Path | None:
    """The core's file. An editable install spreads this package over two folders."""
    paths = [Path(folder, _FILE_NAME) for folder in sys.modules[str(__package__)].__path__]
    return next(filter(Path.exists, paths), None)


def is_switched_on() -> bool:
    """Whether kernels other than XLA's may be used, on any platform."""
    return _is_switched_on


def is_wanted() -> bool:
    """Whether the core is built and switched on. It may yet fail to load."""
    return _is_switched_on and path_if_built() is not None


def switch(on: bool) -> None:
    """Turn the core on or off for all programs that are traced from now on."""
    global _is_switched_on
    _is_switched_on = on


def loaded() -> Library | None:
    """The core, if it is wanted and can be used."""
    return _load() if is_wanted() else None


def register_early() -> None:
    """Register the handlers, if that takes no warning and starts no backend."""
    with contextlib.suppress(*_LOAD_ERRORS):
        if is_wanted() and ffi_version_of_jaxlib() <= _NEWEST_TESTED_FFI:
            _open(path_if_built())


@functools.cache
def _open(path: Path) -> Library:
    return Library(path)


@functools.cache
def _load() -> Library | None:
    path = path_if_built()
    try:
        return _open(path)
    except _LOAD_ERRORS as error:
        warnings.warn(
            f"jaxonehot cannot use its native core, {path}: {error}. Steps on a CPU run through "
            "XLA instead, more slowly. Install jaxonehot again to rebuild the core, or set "
            "JAXONEHOT_NATIVE=0.",
            stacklevel=1,
        )
        return None

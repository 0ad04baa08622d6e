"""Binds the engine's shared library through its own headers. Calls into it release the GIL."""

import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from weakref import WeakSet

from cffi import FFI

from lucebox.errors import EngineError, OutOfMemoryError
from lucebox.files import bundled
from lucebox.settings import read_environment


class DeviceFailedError(EngineError):
    """A device could not be opened, or is lost until the process ends."""


ffi: Any = FFI()
for _header in ("lucebox.h", "lucebox_drafts.h"):
    ffi.cdef(re.sub(r"(?m)^#.*", "", bundled(f"engine/source/include/{_header}").read_text()))


@cache
def library_path() -> Path:
    return read_environment().engine_library or bundled("engine/liblucebox_engine.so")


@cache
def _library() -> Any:
    # It is never unloaded, because its threads may outlive this module when Python exits.
    return ffi.dlopen(str(library_path()), ffi.RTLD_NOW | ffi.RTLD_NODELETE)


class _Engine:
    """Has the headers' constants and functions. The first use of a function loads the library."""

    def __init__(self) -> None:
        self._constants = ffi.dlopen(None)  # cffi takes them from the header, not from a library

    def __getattr__(self, name: str) -> Any:
        source = _library() if name.startswith("lb_") else self._constants
        value = getattr(source, name)
        setattr(self, name, value)
        return value


lib: Any = _Engine()

_ERRORS: dict[int, type[EngineError]] = {
    lib.LB_BAD_ARGUMENT: EngineError,
    lib.LB_OUT_OF_MEMORY: OutOfMemoryError,
    lib.LB_DEVICE_FAILED: DeviceFailedError,
}


def checked(result: Any) -> Any:
    """Returns a call's result, or raises the error that the call recorded."""
    if result:
        return result
    message = ffi.string(lib.lb_error()).decode(errors="replace")
    raise _ERRORS[lib.lb_error_code()](message)


class Handle:
    """Owns an object of the engine, and destroys it on `close` or when it is garbage."""

    def __init__(
        self, kind: str, pointer: Any, destroy: Callable[[Any], None], uses: Iterable["Handle"] = ()
    ) -> None:
        self._kind = kind
        self._pointer: Any = ffi.gc(checked(pointer), destroy)
        self._users: WeakSet[Handle] = WeakSet()
        for handle in uses:
            handle._users.add(self)

    @cached_property
    def pointer(self) -> Any:
        self.require_open()
        return self._pointer

    def require_open(self) -> None:
        if self._pointer is None:
            raise EngineError(f"cannot use a closed {self._kind}")

    def close(self) -> None:
        """Closes the handles that use this one, so that none of them dangles, and then this one."""
        for user in list(self._users):
            user.close()
        pointer = self._pointer
        self._pointer = None
        vars(self).pop("pointer", None)
        if pointer is not None:
            ffi.release(pointer)

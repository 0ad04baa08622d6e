"""Loads the shared library through its own header. Calls into it release the GIL."""

import re
from typing import Any

from cffi import FFI

from lucebox.errors import EngineError, OutOfMemoryError
from lucebox.files import bundled
from lucebox.settings import Process

ffi: Any = FFI()
ffi.cdef(re.sub(r"(?m)^#.*", "", bundled("engine/lucebox.h").read_text()))
library_path = Process().engine_library or bundled("engine/liblucebox_engine.so")
# Never unloaded: its threads may outlive this module when Python exits.
lib: Any = ffi.dlopen(str(library_path), ffi.RTLD_NOW | ffi.RTLD_NODELETE)


def checked(result: Any) -> Any:
    """Passes a call's result through, or raises the reason for its failure."""
    if not result:
        reason = ffi.string(lib.lb_error()).decode(errors="replace")
        if reason.startswith(("out of memory", "out of GPU memory")):
            raise OutOfMemoryError(reason)
        raise EngineError(reason)
    return result


def owned(handle: Any, destroy: Any) -> Any:
    """Destroys the handle when it is dropped."""
    return ffi.gc(checked(handle), destroy)

"""Loads the shared library through its own header. Calls into it release the GIL."""

import re
import sys
from pathlib import Path
from typing import Any

from cffi import FFI

from lucebox.errors import EngineError
from lucebox.settings import EngineBuild


def _installed(name: str) -> Path:
    # An editable install keeps built files in a second folder of this package.
    for folder in sys.modules["lucebox.engine"].__path__:
        if (path := Path(folder, name)).exists():
            return path
    raise EngineError("the engine is not built: run ./lucebox.sh, or install lucebox with pip")


ffi: Any = FFI()
ffi.cdef(re.sub(r"(?m)^#.*", "", _installed("lucebox.h").read_text()))
lib: Any = ffi.dlopen(str(EngineBuild().engine_library or _installed("liblucebox_engine.so")))


def checked(result: Any) -> Any:
    """Passes a call's result through, or raises the reason for its failure."""
    if not result:
        raise EngineError(ffi.string(lib.lb_error()).decode(errors="replace"))
    return result


def owned(handle: Any, destroy: Any, *parents: object) -> Any:
    """Destroys the handle when it is dropped, and keeps its parents alive until then."""
    return ffi.gc(checked(handle), lambda pointer, _=parents: destroy(pointer))

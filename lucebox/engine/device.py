"""A device to run on, and weights loaded onto it."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile
from pathlib import Path

from lucebox.engine.native import checked, ffi, lib, library_path, owned
from lucebox.engine.tensor import Tensor
from lucebox.errors import EngineError
from lucebox.progress import Advance, task

MAX_READERS = 8  # more only queue for the disk and the GIL


def kernel_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""
    names = takewhile(bool, map(lib.lb_cpu_kernels, count()))
    return [ffi.string(name).decode() for name in names]


class Device:
    backend = "cpu"

    def __init__(self, threads: int, kernels: str | None = None) -> None:
        usable = kernel_sets()
        if kernels and kernels not in usable:
            raise EngineError(f"this CPU has no kernel set '{kernels}': use {', '.join(usable)}")
        self.threads = threads
        self.kernels = kernels or usable[0]
        self.handle = owned(lib.lb_cpu_open(self.kernels.encode(), threads), lib.lb_device_close)

    @property
    def name(self) -> str:
        return "cpu"

    @property
    def identity(self) -> str:
        """Of all that its bits depend on."""
        return f"{self.kernels} {hashlib.sha256(library_path.read_bytes()).hexdigest()}"

    def require_healthy(self) -> None:
        """Raises once the hardware has failed, which only a new process can mend."""
        checked(lib.lb_device_is_healthy(self.handle))


class Gpu(Device):
    """`threads` read and quantise its weights."""

    backend = "cuda"

    def __init__(self, threads: int, index: int, library: Path, unified: bool = False) -> None:
        facts = ffi.new("lb_gpu_facts *")
        self.handle = owned(lib.lb_cuda_open(bytes(library), index, facts), lib.lb_device_close)
        self.threads, self.index, self.library = threads, index, library
        self.kernels = f"sm_{facts.capability}"
        self.product: str = ffi.string(facts.name).decode(errors="replace")
        self.driver: int = facts.driver
        self.free_bytes: int = facts.free_bytes  # when it was opened
        self.unified = unified  # its memory is the system's

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    @property
    def identity(self) -> str:
        build = hashlib.sha256(self.library.read_bytes()).hexdigest()
        return f"{super().identity} {self.product} {self.driver} {build}"


class Weights:
    """Tensors in the device's own layout, by name. Several programs may share them."""

    def __init__(self, device: Device, tensors: Iterable[Tensor]) -> None:
        self.device = device
        self.tensors = list(tensors)
        shapes = [(t.type.code, t.rows, t.columns, t.is_vector) for t in self.tensors]
        created = lib.lb_weights_create(device.handle, shapes, len(shapes))
        self.handle = owned(created, lib.lb_weights_destroy)
        self.handles = {
            tensor.name: lib.lb_weights_tensor(self.handle, index)
            for index, tensor in enumerate(self.tensors)
        }
        self.is_loaded = False
        self.load()

    def load(self) -> None:
        if self.is_loaded:
            return
        size = sum(tensor.nbytes for tensor in self.tensors)
        message = f"Reading the weights ({size / 1e9:.2f} GB)"
        with (
            task("reading", message, size, quiet=True) as advance,
            ThreadPoolExecutor(min(self.device.threads, MAX_READERS)) as readers,
        ):
            list(readers.map(lambda tensor: self._upload(tensor, advance), self.tensors))
        self.is_loaded = True

    def unload(self) -> None:
        """Frees their memory until the next `load`."""
        lib.lb_weights_unload(self.handle)
        self.is_loaded = False

    def _upload(self, tensor: Tensor, advance: Advance) -> None:
        for rows in tensor.slices():
            data = tensor.read(rows)
            checked(lib.lb_tensor_write(self.handles[tensor.name], rows.start, data, len(data)))
            advance(len(data))

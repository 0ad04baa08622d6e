"""The devices that run programs, and the weights that are loaded onto them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal, Self

from lucebox.engine.native import DeviceFailedError, Handle, checked, ffi, lib, library_path
from lucebox.engine.tensor import Tensor
from lucebox.errors import EngineError
from lucebox.progress import Advance, task

MAX_READERS = 8  # more threads only queue for the disk and the GIL
GRAPH_BYTES: int = lib.LB_GRAPH_BYTES  # the most that a GPU's CUDA graphs take

BackendName = Literal["cpu", "cuda"]


class Knob(IntEnum):
    """A choice of how a GPU does some work. All of a knob's candidates give the same bits."""

    FUSION = lib.LB_KNOB_FUSION
    GEMV = lib.LB_KNOB_GEMV
    VERIFY = lib.LB_KNOB_VERIFY
    PREFILL = lib.LB_KNOB_PREFILL
    ATTENTION = lib.LB_KNOB_ATTENTION


def kernel_sets() -> list[str]:
    """Returns the kernel sets that this CPU can run, fastest first."""
    names: list[str] = []
    while name := lib.lb_cpu_kernels(len(names)):
        names.append(ffi.string(name).decode())
    return names


def _choose_kernels(requested: str | None) -> str:
    usable = kernel_sets()
    if requested and requested not in usable:
        raise EngineError(f"this CPU has no kernel set '{requested}': use {', '.join(usable)}")
    return requested or usable[0]


def _file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Device(ABC):
    """A device holds weights and runs programs. `Cpu`, `Gpu` and `MetaDevice` open one."""

    backend: BackendName

    def __init__(self, threads: int, kernels: str, pointer: Any) -> None:
        self.threads = threads
        self.kernels = kernels
        self.handle = Handle("device", pointer, lib.lb_device_close)

    @property
    @abstractmethod
    def name(self) -> str:
        """The name is spelled as in the `device` setting."""

    @property
    def identity(self) -> str:
        """This text changes with anything that could change the bits that the device computes."""
        return f"{self.kernels} {_file_hash(library_path())}"

    def candidates(self, knob: Knob) -> range:
        return range(lib.lb_device_candidates(self.handle.pointer, knob))

    def tune(self, knob: Knob, candidate: int) -> None:
        checked(lib.lb_device_tune(self.handle.pointer, knob, candidate))

    def require_healthy(self) -> None:
        """Raises once the hardware has failed, which only a new process can mend."""
        try:
            checked(lib.lb_device_is_healthy(self.handle.pointer))
        except DeviceFailedError as error:
            raise DeviceFailedError(f"{error}, on {self.name}") from None

    def close(self) -> None:
        """Closes the device's weights and programs and ends its threads. It may be called again."""
        self.handle.close()


class Cpu(Device):
    backend = "cpu"

    def __init__(self, threads: int, kernels: str | None = None) -> None:
        kernels = _choose_kernels(kernels)
        super().__init__(threads, kernels, lib.lb_cpu_open(kernels.encode(), threads))

    @property
    def name(self) -> str:
        return "cpu"


class Gpu(Device):
    """An NVIDIA GPU. Its `threads` run on the host, where they read and quantise weights."""

    backend = "cuda"

    def __init__(self, threads: int, index: int, library: Path, unified: bool = False) -> None:
        info = ffi.new("lb_gpu_info *")
        pointer = lib.lb_cuda_open(bytes(library), index, info)
        super().__init__(threads, f"sm_{info.capability}", pointer)
        self.index = index
        self.library = library
        self.product: str = ffi.string(info.name).decode(errors="replace")
        self.driver: int = info.driver
        self.free_bytes: int = info.free_bytes  # when it was opened
        self.unified = unified  # its memory is the system's

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    @property
    def identity(self) -> str:
        return f"{super().identity} {self.product} {self.driver} {_file_hash(self.library)}"


class MetaDevice(Device):
    """Lays out weights and programs as a device of `backend` would, but allocates nothing.

    The one for CUDA needs neither a GPU nor the CUDA back end. Only a CPU's sizes depend on
    `threads` and `kernels`.
    """

    def __init__(self, backend: BackendName, threads: int = 1, kernels: str | None = None) -> None:
        self.backend = backend
        if backend == Cpu.backend:
            kernels = _choose_kernels(kernels)
            pointer = lib.lb_cpu_open_meta(kernels.encode(), threads)
        elif backend == Gpu.backend:
            pointer = lib.lb_cuda_open_meta()
        else:
            raise EngineError(f"there is no back end '{backend}': use cpu or cuda")
        super().__init__(threads, kernels or backend, pointer)

    @property
    def name(self) -> str:
        return "meta"

    @classmethod
    def like(cls, device: Device) -> Self:
        return cls(device.backend, device.threads, device.kernels)


class Weights:
    """Holds tensors in a device's own layout. Several programs may share them."""

    def __init__(self, device: Device, tensors: Iterable[Tensor], *, is_lazy: bool = False) -> None:
        """With `is_lazy`, it only takes the memory, and the caller must `write` every row."""
        self.device = device
        self.tensors = list(tensors)
        shapes = [
            (t.type.code, t.rows, t.columns, t.is_vector, t.is_offloaded) for t in self.tensors
        ]
        pointer = lib.lb_weights_create(device.handle.pointer, shapes, len(shapes))
        self.handle = Handle("set of weights", pointer, lib.lb_weights_destroy, [device.handle])
        size = lib.lb_weights_bytes(pointer)
        self.nbytes: int = size.on_device  # with its padding
        self.offloaded_bytes: int = size.offloaded  # in the host's memory
        self.unpinned_bytes: int = size.unpinned  # of those, which make every step slower
        self._native_tensors = {
            tensor.name: lib.lb_weights_tensor(pointer, index)
            for index, tensor in enumerate(self.tensors)
        }
        self.is_loaded = False
        if is_lazy or isinstance(device, MetaDevice):
            return
        try:
            self.load()
        except BaseException:
            self.close()  # or the traceback would keep the memory
            raise

    @property
    def native_tensors(self) -> dict[str, Any]:
        """These pointers, by tensor name, are valid until the weights are closed."""
        self.handle.require_open()
        return self._native_tensors

    def load(self) -> None:
        self.handle.require_open()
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
        """Frees the device's memory until the next `load`. Their programs stay valid."""
        lib.lb_weights_unload(self.handle.pointer)
        self.is_loaded = False

    def close(self) -> None:
        """Frees the memory, and closes the programs that use it. It may be called again."""
        self.handle.close()
        self.is_loaded = False

    def _upload(self, tensor: Tensor, advance: Advance) -> None:
        for rows in tensor.slices():
            data = tensor.read(rows)
            self.write(tensor, rows, data)
            advance(len(data))

    def write(self, tensor: Tensor, rows: range, data: bytes) -> None:
        target = self.native_tensors[tensor.name]
        checked(lib.lb_tensor_write(target, rows.start, data, len(data)))


def weights_memory(device: Device, tensors: Iterable[Tensor]) -> int:
    """Returns the bytes that the tensors would take on such a device, without reading them."""
    tensors = list(tensors)
    if not tensors:
        return 0
    with closing(MetaDevice.like(device)) as meta:
        return Weights(meta, tensors).nbytes

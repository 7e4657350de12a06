"""The few calls into NVIDIA's driver that finding a GPU and feeding an engine need."""

import ctypes
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

from quantline.errors import QuantlineError
from quantline.runtime.compilers.base import NotRunnableHere
from quantline.signature import Array

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class Gpu:
    """The first visible GPU, in the context that the CUDA runtime, and so TensorRT, uses."""

    def __init__(self, driver: ctypes.CDLL) -> None:
        self._driver, self._context, device = driver, c_void_p(), c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        major, minor = c_int(), c_int()
        for number, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
            self._call("cuDeviceGetAttribute", byref(number), attribute, device)
        self._device, self.arch = device, f"sm_{major.value}{minor.value}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU the calling thread's, which the other methods need."""
        if not self._context:
            self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def allocate(self, size: int, owner: object) -> int:
        """Allocate GPU memory that lives as long as `owner`."""
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        weakref.finalize(owner, self._release, "cuMemFree_v2", address)
        return address.value

    def new_stream(self, owner: object) -> int:
        stream = c_void_p()
        self._call("cuStreamCreate", byref(stream), 0)
        weakref.finalize(owner, self._release, "cuStreamDestroy_v2", stream)
        return stream.value or 0

    def upload(self, address: int, array: Array) -> None:
        host = c_void_p(array.ctypes.data)
        self._call("cuMemcpyHtoD_v2", c_uint64(address), host, c_size_t(array.nbytes))

    def download(self, address: int, array: Array) -> None:
        host = c_void_p(array.ctypes.data)
        self._call("cuMemcpyDtoH_v2", host, c_uint64(address), c_size_t(array.nbytes))

    def wait(self, stream: int) -> None:
        self._call("cuStreamSynchronize", c_void_p(stream))

    def _release(self, function: str, handle: object) -> None:
        with self.current():
            getattr(self._driver, function)(handle)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            text = c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            raise QuantlineError(
                f"CUDA failed in {function}: {(text.value or b'unknown error').decode()}. "
                "Check the driver and the GPU's free memory with nvidia-smi."
            )


@cache
def find_gpu() -> Gpu | None:
    try:
        return Gpu(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    except (OSError, QuantlineError):
        return None


def require_gpu() -> Gpu:
    if gpu := find_gpu():
        return gpu
    raise NotRunnableHere(
        "This model is for CUDA, and no NVIDIA GPU was found. Load it on a machine that has one."
    )

"""TVM's run-time libraries through ctypes, so that the kit needs no package but numpy."""

import ctypes
import site
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The kinds of value in TVM's c_api.h.
NONE, INTEGER, BOOL, DATA_TYPE, DEVICE = 0, 1, 2, 5, 6
RAW_TEXT, SMALL_TEXT, FIRST_OBJECT = 8, 11, 64
HEADER_BYTES = 24  # of an object, before its own fields
CUDA, CPU, POOLED = 2, 1, 2
TYPE_CODES = "iuf"  # DLPack's 0, 1 and 2
BY_THE_ADDRESSES = 4  # cudaMemcpyDefault


class Value(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("length", c_int32), ("bits", c_int64))


class Bytes(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t))


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device", c_int64), ("rank", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", c_void_p), ("offset", c_int64)),
    )


Callback = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(Value), c_int32, POINTER(Value))


class Machine(NamedTuple):
    main: Value
    set_instrument: Value


def _cuda_runtime() -> ctypes.CDLL:
    name = "libcudart.so.13"
    installed = [*Path("/usr/local").glob(f"cuda*/lib64/{name}")]
    installed += [p for s in site.getsitepackages() for p in Path(s).glob(f"nvidia/*/lib/{name}")]
    try:
        return ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    except OSError:
        if not installed:
            raise
        return ctypes.CDLL(str(installed[0]), ctypes.RTLD_GLOBAL)


class Runtime:
    def __init__(self, libraries: Path) -> None:
        self._cuda, self._callbacks = _cuda_runtime(), []
        self._api, *_ = (
            ctypes.CDLL(str(libraries / f"libtvm_{name}.so"), ctypes.RTLD_GLOBAL)
            for name in ("ffi", "runtime", "runtime_cuda")
        )
        self._api.TVMFFIErrorSetRaisedFromCStr.argtypes = c_char_p, c_char_p

    def call(self, function: str | Value, *arguments: Value | str | int) -> Value:
        if isinstance(function, str):
            handle, name = c_void_p(), function.encode()
            self._check(
                self._api.TVMFFIFunctionGetGlobal(byref(Bytes(name, len(name))), byref(handle))
            )
        else:
            handle = c_void_p(function.bits)
        texts = {
            x: ctypes.create_string_buffer(x.encode()) for x in arguments if isinstance(x, str)
        }
        values, result = (Value * len(arguments))(), Value()
        for place, x in enumerate(arguments):
            if isinstance(x, str):
                x = Value(RAW_TEXT, 0, ctypes.addressof(texts[x]))
            values[place] = Value(INTEGER, 0, x) if isinstance(x, int) else x
        self._check(self._api.TVMFFIFunctionCall(handle, values, len(values), byref(result)))
        return result

    def release(self, value: Value) -> None:
        if value.kind >= FIRST_OBJECT:
            self._api.TVMFFIObjectDecRef(c_void_p(value.bits))

    def _check(self, status: int) -> None:
        if status:
            error = c_void_p()
            self._api.TVMFFIErrorMoveFromRaised(byref(error))
            message = Bytes.from_address(error.value + HEADER_BYTES + ctypes.sizeof(Bytes))
            raise RuntimeError(message.data[: message.size].decode(errors="replace"))

    def function(self, body: Callable[..., bytes | None]) -> Value:
        """Make a function that TVM can call. It may return bytes."""

        @Callback
        def called(_: Any, arguments: Any, count: int, result: Any) -> int:
            try:
                if (content := body(*arguments[:count])) is not None:
                    self._api.TVMFFIBytesFromByteArray(byref(Bytes(content, len(content))), result)
            except Exception as error:  # it cannot pass through TVM's frames
                self._api.TVMFFIErrorSetRaisedFromCStr(b"RuntimeError", repr(error).encode())
                return -1
            return 0

        handle = c_void_p()
        self._callbacks.append(called)
        self._check(self._api.TVMFFIFunctionCreate(None, called, None, byref(handle)))
        return _object(handle.value)

    def load(self, folder: Path) -> Machine:
        """A library holds CUDA source, and asks for its machine code. The kit has that ready."""
        code = self.function(lambda *_: (folder / "kernels.fatbin").read_bytes())
        name = b"tvm_callback_cuda_compile"
        self._api.TVMFFIFunctionSetGlobal(byref(Bytes(name, len(name))), c_void_p(code.bits), 1)

        def member(module: Value, name: str) -> Value:
            return self.call("ffi.ModuleGetFunction", module, name, Value(BOOL, 0, 1))

        library = self.call("ffi.ModuleLoadFromFile", str(folder / "model.so"))
        machine = self.call(member(library, "vm_load_executable"))
        self.call(member(machine, "vm_initialization"), CUDA, 0, POOLED, CPU, 0, POOLED)
        return Machine(member(machine, "main"), member(machine, "set_instrument"))

    def tensor(self, array: np.ndarray) -> Value:
        code = TYPE_CODES.index(array.dtype.kind) | 8 * array.itemsize << 8 | 1 << 16
        shape, kinds = self.call("ffi.Shape", *array.shape), ((DATA_TYPE, code), (DEVICE, CUDA))
        options = [Value(kind, 0, bits) for kind, bits in kinds]
        tensor = self.call("runtime.TVMTensorAllocWithScope", shape, *options, Value(NONE))
        self.write(tensor, array)
        return tensor

    def write(self, tensor: Value, array: np.ndarray) -> None:
        address, dtype, _ = _memory(tensor)
        array = np.ascontiguousarray(array, dtype)
        self._copy(address, array.ctypes.data, array.nbytes)

    def read(self, tensor: Value) -> np.ndarray:
        address, dtype, shape = _memory(tensor)
        array = np.empty(shape, dtype)
        self._copy(array.ctypes.data, address, array.nbytes)
        return array

    def _copy(self, to: int, source: int, size: int) -> None:
        self._cuda.cudaMemcpy(c_void_p(to), c_void_p(source), c_size_t(size), BY_THE_ADDRESSES)
        self.wait()

    def is_recording(self) -> bool:
        """TVM has a stream of its own only while it records a CUDA graph."""
        self._api.TVMFFIEnvGetStream.restype = c_void_p
        return bool(self._api.TVMFFIEnvGetStream(CUDA, 0))

    def wait(self) -> None:
        if status := self._cuda.cudaDeviceSynchronize() or self._cuda.cudaGetLastError():
            raise RuntimeError(f"CUDA failed with the error {status}.")


def _object(address: int) -> Value:
    return Value(c_int32.from_address(address + 8).value, 0, address)


def _memory(value: Value) -> tuple[int, np.dtype, list[int]]:
    tensor = Tensor.from_address(value.bits + HEADER_BYTES)
    dtype = np.dtype(f"{TYPE_CODES[tensor.code]}{tensor.bits // 8}")
    return tensor.data + tensor.offset, dtype, tensor.shape[: tensor.rank]


def text_of(value: Value) -> str:
    if value.kind == SMALL_TEXT:
        return bytes(value)[8 : 8 + value.length].decode()
    address = (
        value.bits
        if value.kind == RAW_TEXT
        else c_void_p.from_address(value.bits + HEADER_BYTES).value
    )
    return ctypes.string_at(address).decode()

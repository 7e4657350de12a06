"""Turns a `Subgraph` into the bytes of a .tflite file and back, with LiteRT's schema classes."""

import hashlib
import struct
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from quantline.errors import QuantlineError
from quantline.export.tflite.subgraph import Operator, Subgraph, Tensor
from quantline.files import TFLITE_IDENTIFIER, shown
from quantline.quantize.plan import TensorPlan

_ALIGNMENT = 16  # of weights, as the schema asks and vector loads need
_MAX_BYTES = 2**31 - 2**24  # a flatbuffer's offsets have 31 bits
_VERSIONS = {"BROADCAST_TO": 2}  # runtimes pick their kernels by type, and take version 1 of others
# The classes of options that are not named after their operator.
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "CONV_3D_TRANSPOSE": "Conv3D",
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
}


def has_schema() -> bool:
    return find_spec("ai_edge_litert") is not None


def _schema() -> Any:
    if not has_schema():
        raise QuantlineError(
            'A .tflite file needs LiteRT. In a clone of Quantline, run: pip install ".[tflite]"'
        )
    return import_module("ai_edge_litert.schema_py_generated")


def to_bytes(subgraph: Subgraph) -> bytes:
    schema, used = _schema(), [*subgraph.inputs, *subgraph.outputs]
    used += [tensor for op in subgraph.operators for tensor in (*op.inputs, *op.outputs)]
    index = {tensor: position for position, tensor in enumerate(dict.fromkeys(used))}
    codes = list(dict.fromkeys(operator.code for operator in subgraph.operators))
    buffers = _Buffers(schema)
    graph = _filled(
        schema.SubGraphT(),
        name="main",
        tensors=[_tensor(schema, tensor, buffers.add(tensor)) for tensor in index],
        inputs=[index[tensor] for tensor in subgraph.inputs],
        outputs=[index[tensor] for tensor in subgraph.outputs],
        operators=[_operator(schema, op, codes.index(op.code), index) for op in subgraph.operators],
    )
    if buffers.size > _MAX_BYTES:
        raise QuantlineError("The weights exceed the 2 GB that a .tflite file holds.")
    inputs, outputs = (
        [_filled(schema.TensorMapT(), name=port.name, tensorIndex=index[port]) for port in side]
        for side in (subgraph.inputs, subgraph.outputs)
    )
    signature = {"inputs": inputs, "outputs": outputs, "signatureKey": "serving_default"}
    model = _filled(
        schema.ModelT(),
        version=3,
        description="Quantline",
        operatorCodes=[_operator_code(schema, code) for code in codes],
        subgraphs=[graph],
        buffers=buffers.all,
        signatureDefs=[_filled(schema.SignatureDefT(), **signature)],
    )
    builder = import_module("flatbuffers").Builder(buffers.size + 2**16)
    builder.Finish(model.Pack(builder), file_identifier=TFLITE_IDENTIFIER)
    return bytes(builder.Output())


def _filled(table: Any, **fields: object) -> Any:
    for name, value in fields.items():
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


class _AlignedBuffer:
    def __init__(self, table: Any) -> None:
        self._table = table

    def Pack(self, builder: Any) -> Any:  # the name that the schema's classes call
        builder.Prep(_ALIGNMENT, self._table.data.size)
        return self._table.Pack(builder)


class _Buffers:
    """Stores equal constants once. Buffer 0 stays empty, and stands for every activation."""

    def __init__(self, schema: Any) -> None:
        self._schema, self._known = schema, dict[bytes, int]()
        self.all: list[Any] = [schema.BufferT()]
        self.size = 0

    def add(self, tensor: Tensor) -> int:
        if tensor.data is None:
            return 0
        data = np.ascontiguousarray(tensor.data).reshape(-1).view(np.uint8)
        key = hashlib.sha1(data.data, usedforsecurity=False).digest()
        if key not in self._known:
            self._known[key] = len(self.all)
            self.all.append(_AlignedBuffer(_filled(self._schema.BufferT(), data=data)))
            self.size += data.size + _ALIGNMENT
        return self._known[key]


def _tensor(schema: Any, tensor: Tensor, buffer: int) -> Any:
    quantization, grid = None, tensor.grid
    if (scale := grid.scale if grid else tensor.weight_scale) is not None:
        scales = np.asarray(scale, np.float32).reshape(-1)
        quantization = _filled(
            schema.QuantizationParametersT(),
            scale=scales,
            zeroPoint=np.full(scales.size, grid.zero_point if grid else 0, np.int64),
            quantizedDimension=tensor.axis if scales.size > 1 else 0,
        )
    return _filled(
        schema.TensorT(),
        name=tensor.name,
        type=getattr(schema.TensorType, tensor.dtype.upper()),
        shape=np.array(tensor.shape, np.int32),
        hasRank=True,
        buffer=buffer,
        quantization=quantization,
    )


def _operator_code(schema: Any, code: str) -> Any:
    number = getattr(schema.BuiltinOperator, code)
    return _filled(
        schema.OperatorCodeT(),
        builtinCode=number,
        deprecatedBuiltinCode=min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
        version=_VERSIONS.get(code, 1),
    )


def _operator(schema: Any, operator: Operator, code: int, index: dict[Tensor, int]) -> Any:
    table = _filled(
        schema.OperatorT(),
        opcodeIndex=code,
        inputs=[index[tensor] for tensor in operator.inputs],
        outputs=[index[tensor] for tensor in operator.outputs],
    )
    if operator.options:
        wanted = f"{_OPTIONS.get(operator.code, operator.code)}Options".replace("_", "").lower()
        kind = next(name for name in vars(schema.BuiltinOptions) if name.lower() == wanted)
        enums = {
            "padding": schema.Padding,
            "fusedActivationFunction": schema.ActivationFunctionType,
        }
        options = {
            name: getattr(enums[name], value) if name in enums else value
            for name, value in operator.options.items()
        }
        table.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
        table.builtinOptions = _filled(getattr(schema, f"{kind}T")(), **options)
    return table


def read_subgraph(path: Path) -> Subgraph:
    """Read the main subgraph of any tool's file, without its weights."""
    schema, remedy = _schema(), "Give a whole .tflite file."
    try:
        content = path.read_bytes()
    except OSError as error:
        raise QuantlineError(f"Cannot read {shown(path)}: {error.strerror}. {remedy}") from error
    try:
        if content[4:8] != TFLITE_IDENTIFIER:
            raise ValueError
        return _main_subgraph(schema, schema.ModelT.InitFromPackedBuf(content, 0))
    except (struct.error, ValueError, TypeError, LookupError) as error:
        raise QuantlineError(
            f"{shown(path)} is damaged, or is no TFLite model. {remedy}"
        ) from error


def _main_subgraph(schema: Any, model: Any) -> Subgraph:
    types, codes = (
        {number: name for name, number in vars(enum).items() if name.isupper()}
        for enum in (schema.TensorType, schema.BuiltinOperator)
    )
    graph = model.subgraphs[0]
    tensors = [_read_tensor(table, types[table.type].lower()) for table in graph.tensors]

    def at(indices: Any) -> list[Tensor]:
        return [tensors[index] for index in _listed(indices) if index >= 0]

    operators = []
    for table in _listed(graph.operators):
        code = model.operatorCodes[table.opcodeIndex]
        builtin = codes[max(code.builtinCode, code.deprecatedBuiltinCode)]
        name = code.customCode.decode(errors="replace") if code.customCode else builtin
        options, outputs = getattr(table.builtinOptions, "__dict__", {}), at(table.outputs)
        node = outputs[0].name if outputs else ""
        operators.append(Operator(name, at(table.inputs), outputs, options, node))
    # Converters keep the model's own names for its ports in the signature.
    for signature in _listed(model.signatureDefs)[:1]:
        for port in (*_listed(signature.inputs), *_listed(signature.outputs)):
            if signature.subgraphIndex == 0 and port.name:
                tensors[port.tensorIndex].name = port.name.decode(errors="replace")
    return Subgraph(at(graph.inputs), at(graph.outputs), operators)


def _listed(vector: Any) -> list[Any]:
    return [] if vector is None else list(vector)


def _read_tensor(table: Any, dtype: str) -> Tensor:
    name = (table.name or b"").decode(errors="replace")
    tensor = Tensor(name, dtype, tuple(map(int, _listed(table.shape))))
    scales = _listed(table.quantization and table.quantization.scale)
    if len(scales) == 1 and dtype in ("int8", "uint8", "int16", "uint16"):
        zero_point = int(sum(_listed(table.quantization.zeroPoint)))
        grid = {"dtype": dtype, "scale": float(scales[0]), "zero_point": zero_point}
        tensor.grid = TensorPlan.model_validate(grid)
    return tensor

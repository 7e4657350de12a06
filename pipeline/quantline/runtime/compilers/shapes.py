"""The model's inputs and outputs: describing them, fixing their sizes, and an example."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantline.data.random import RandomReader
from quantline.errors import QuantlineError, did_you_mean
from quantline.graph.editing import name_of
from quantline.graph.interface import declared_inputs, fix_shapes
from quantline.graph.standardize import infer_shapes
from quantline.prepare.passes.constants import fold_constants
from quantline.runtime.compilers.manifest import Tensor
from quantline.signature import Feed, InputSpec, Shapes, fits, shape_text


def input_specs(model: ir.Model) -> list[InputSpec]:
    return declared_inputs(model, Path("the model"))


def describe(value: ir.Value) -> Tensor:
    if not isinstance(value.type, ir.TensorType):
        raise QuantlineError(
            f"{value.name!r} is not a tensor. Export the model with tensors as its outputs."
        )
    sizes = [size if isinstance(size, int) and size >= 0 else None for size in value.shape or ()]
    return Tensor(
        name=name_of(value),
        dtype=value.type.dtype.numpy().name,
        shape=None if value.shape is None else tuple(sizes),
    )


def is_static(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def set_shapes(model: ir.Model, shapes: Shapes) -> None:
    """Fix the sizes that are given, and fold what they make constant."""
    specs = {spec.name: spec for spec in input_specs(model)}
    for name, shape in shapes.items():
        if name not in specs:
            raise QuantlineError(
                f"The model has no input {name!r}.{did_you_mean(name, specs)} "
                f"It has: {', '.join(specs)}."
            )
        declared = specs[name].shape
        if declared is not None and len(declared) == len(shape):
            shape = [size or old for size, old in zip(shape, declared, strict=True)]
        if declared is not None and not fits(shape, declared):
            raise QuantlineError(
                f"The input {name!r} is {shape_text(declared)}, so it cannot be "
                f"{shape_text(shape)}. Change only the axes marked ?."
            )
        specs[name] = replace(specs[name], shape=tuple(shape))
    fix_shapes(model, list(specs.values()))
    fold_constants(model)
    infer_shapes(model)


def make_static(model: ir.Model, backend: str) -> list[str]:
    """Fix a dynamic batch at 1, refuse other dynamic axes, and return what to tell the user."""
    how = 'input_shape in the config, or -m "INPUT:(SIZE,…)" to `quantline compile`'
    batched = {}
    for spec in input_specs(model):
        if spec.shape is None or None in spec.shape[1:]:
            shape = "of unknown rank" if spec.shape is None else shape_text(spec.shape)
            raise QuantlineError(
                f"{backend} is given fixed sizes here, but the input {spec.name!r} is {shape}. "
                f"Fix them with {how}."
            )
        if None in spec.shape:
            batched[spec.name] = (1, *spec.shape[1:])
    set_shapes(model, batched)
    if not batched:
        return []
    return [f"The first axis of {', '.join(batched)} was fixed at 1. For another size, give {how}."]


def random_feed(model: ir.Model) -> Feed:
    return {
        spec.name: RandomReader(spec, stream).read([Path("random-0")])
        for stream, spec in enumerate(input_specs(model))
    }

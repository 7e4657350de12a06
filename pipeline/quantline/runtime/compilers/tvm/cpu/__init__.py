"""Kernels for CPUs: tiled in registers, vectorized, and shared among threads."""

from collections.abc import Callable

from quantline.runtime.compilers.cpus import InstructionSet
from quantline.runtime.compilers.tvm.cpu.copies import write_elementwise
from quantline.runtime.compilers.tvm.cpu.dots import dot_for
from quantline.runtime.compilers.tvm.cpu.products import ProductWriter
from quantline.runtime.compilers.tvm.cpu.rows import write_rows
from quantline.runtime.compilers.tvm.cpu.sliding import SlidingWriter
from quantline.runtime.compilers.tvm.cpu.tiles import Tile, ranked_tiles
from quantline.runtime.compilers.tvm.elements import Elements
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel
from quantline.runtime.compilers.tvm.lowering.operators import Product, Rows, Sliding, operator_of
from quantline.runtime.compilers.tvm.tir import Function


def write_kernel(kernel: Kernel, instructions: InstructionSet, tile: Tile | None = None) -> Function:
    """`tile` is for a product, in place of the one that the model of costs ranks first."""
    function, operator = Function(kernel.output), operator_of(kernel.layer)
    # Behind a layer, Quantize multiplies by 1 / scale, as onnxruntime's integer kernels do.
    elements = Elements(function, kernel, divides_exactly=operator is None)
    if isinstance(operator, Product):
        writer = ProductWriter(kernel, dot_for(instructions, operator.is_integer))
        writer.write(elements, tile or ranked_tiles(writer.extent, writer.dot, instructions.registers)[0])
    elif isinstance(operator, Sliding):
        SlidingWriter(elements, operator, instructions.lanes).write()
    elif isinstance(operator, Rows):
        write_rows(elements, operator, instructions.lanes)
    else:
        write_elementwise(elements, instructions.lanes)
    return function

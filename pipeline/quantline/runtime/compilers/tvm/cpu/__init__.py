"""Kernels for CPUs: tiled in registers, vectorized, and shared among threads."""

from quantline.runtime.compilers.cpus import InstructionSet
from quantline.runtime.compilers.tvm.cpu.copies import write_elementwise
from quantline.runtime.compilers.tvm.cpu.products import ProductWriter
from quantline.runtime.compilers.tvm.cpu.rows import write_rows
from quantline.runtime.compilers.tvm.cpu.sliding import SlidingWriter
from quantline.runtime.compilers.tvm.cpu.tiles import Tile
from quantline.runtime.compilers.tvm.elements import Elements
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel
from quantline.runtime.compilers.tvm.lowering.operators import Product, Rows, Sliding, operator_of
from quantline.runtime.compilers.tvm.tir import Function


def write_kernel(
    kernel: Kernel, instructions: InstructionSet, tile: Tile | None = None
) -> Function:
    """`tile` is for a product, in place of the one that the model of costs ranks first."""
    elements, operator = Elements(kernel), operator_of(kernel.layer)
    if isinstance(operator, Product):
        ProductWriter(kernel, instructions).write(elements, tile)
    elif isinstance(operator, Sliding):
        SlidingWriter(elements, operator, instructions.lanes).write()
    elif isinstance(operator, Rows):
        write_rows(elements, operator, instructions.lanes)
    else:
        write_elementwise(elements, instructions.lanes)
    return elements.function

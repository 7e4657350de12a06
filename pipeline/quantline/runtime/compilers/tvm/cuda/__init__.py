"""Kernels for NVIDIA's GPUs."""

from quantline.runtime.compilers.tvm.cuda.pointwise import (
    write_elementwise,
    write_rows,
    write_sliding,
)
from quantline.runtime.compilers.tvm.cuda.products import ProductWriter
from quantline.runtime.compilers.tvm.elements import Elements
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel
from quantline.runtime.compilers.tvm.lowering.operators import Product, Rows, Sliding, operator_of
from quantline.runtime.compilers.tvm.tir import Function


def write_kernel(kernel: Kernel, arch: str) -> Function:
    elements, operator = Elements(kernel), operator_of(kernel.layer)
    if isinstance(operator, Product):
        ProductWriter(elements, arch).write()
    elif isinstance(operator, Sliding):
        write_sliding(elements, operator)
    elif isinstance(operator, Rows):
        write_rows(elements, operator)
    else:
        write_elementwise(elements)
    return elements.function

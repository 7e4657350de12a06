"""A convolution or matrix product, as products of matrices: [rows, depth] × [depth, outputs]."""

import math

import numpy as np
import onnx_ir as ir

from quantline.runtime.compilers.tvm.elements import Elements, Index
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel
from quantline.runtime.compilers.tvm.lowering.operators import (
    Product,
    inputs_of,
    operator_of,
    shape_of,
)
from quantline.runtime.compilers.tvm.tir import Expr, cast, load, unravel
from quantline.signature import Array


class Matrices:
    """There are `count` of them: one for each group, or for each matrix of a second input."""

    def __init__(self, kernel: Kernel) -> None:
        product = operator_of(kernel.layer)
        assert kernel.layer is not None
        assert isinstance(product, Product)
        self.product, self.x, self._other = product, *(inputs_of(kernel.layer) * 2)[:2]
        *pixels, outputs = shape_of(kernel.layer.outputs[0])
        self._batch = pixels[:-1] if product.weights is None else []
        self._pixels = pixels[len(self._batch) :]
        self.count = product.groups * math.prod(self._batch)
        self.rows, self.outputs = math.prod(self._pixels), outputs // product.groups
        self.channels = shape_of(self.x)[-1] // product.groups
        self.depth = self.channels * math.prod(window.kernel for window in product.windows)

    def group(self, matrix: Expr) -> Expr:
        return 0 if self.product.weights is None else matrix

    def pixel(self, matrix: Expr, row: Expr) -> Index:
        """Return a row's index in the input, less the channel. A spatial axis counts windows."""
        batch = self._batch_index(matrix, self.x) if self.product.weights is None else []
        return [*batch, *unravel(row, self._pixels)]

    def second_input(self, elements: Elements, matrix: Expr, along: Expr, output: Expr) -> Expr:
        return elements.at(self._other, [*self._batch_index(matrix, self._other), along, output])

    def _batch_index(self, matrix: Expr, value: ir.Value) -> Index:
        places, shape = unravel(matrix, self._batch), shape_of(value)
        return [places[axis] if shape[axis - 2] > 1 else 0 for axis in range(2 - len(shape), 0)]

    def zero_point_terms(self, zero: int) -> Array:
        """Σ (a − z)(b − w) = Σ ab − z·Σ (b − w) − w·Σ a. Return the second term, by output."""
        weights, zero_points = self.product.weights, self.product.weight_zero_points
        assert weights is not None
        totals = weights.reshape(len(weights), -1).sum(1, np.int64)
        return np.asarray(
            zero * (totals - self.depth * (0 if zero_points is None else zero_points))
        )

    def write(
        self, elements: Elements, place: Index, sums: Expr, excess: Array | None, row_total: Expr
    ) -> None:
        """Correct the sum at [matrix, row, output], and pass it through all that is fused behind.

        `excess` is taken off by output. `row_total` is Σ a, which only weights' zero points need.
        """
        f, (matrix, row, output) = elements.function, place
        output += self.group(matrix) * self.outputs
        if excess is not None:
            sums -= load(f.argument(excess), output)
        if (zero_points := self.product.weight_zero_points) is not None:
            sums -= cast(load(f.argument(zero_points), output), "int32") * row_total
        elements.write([*unravel(matrix, self._batch), *unravel(row, self._pixels), output], sums)

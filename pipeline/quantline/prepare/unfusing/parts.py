"""What the rules share: a formula with several results, at any opset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, constant, operand
from quantline.prepare.passes.formula import Formula, Operand
from quantline.signature import Array

Results = Sequence[ir.Value | None]  # one for each output of the fused node, in their order


class NoStandardForm(Exception):
    """Its argument says why a fused node has to stay."""


class UnknownShape(NoStandardForm):
    """The shape may become known once the nodes in front are standard."""


class Parts(Formula):
    """Adds the standard nodes that stand for one fused node."""

    main: ir.Value | None = None  # the result of the part that inherits the node's name

    def input(self, position: int) -> ir.Value | None:
        return operand(self.node, position)

    def setting(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def weight(self, position: int) -> Array:
        if (array := constant(self.input(position))) is None:
            raise NoStandardForm("its weight or bias is computed at run time")
        return array

    def shape_of(self, value: ir.Value | None) -> ir.Shape:
        if value is None or value.shape is None:
            raise UnknownShape("the shape of its input is unknown")
        return value.shape

    def plus(self, x: ir.Value | None, term: Operand) -> ir.Value | None:
        return x if term is None else self("Add", x, term)

    def integer(self, number: int, dtype: type[np.integer] = np.int64) -> ir.Value:
        return self.builder.constant(f"{self.node.name}_number", np.array(number, dtype))

    def size(self, x: ir.Value | None, axis: int) -> ir.Value:
        return self("Gather", self("Shape", x), self.integer(axis))

    def count(self, start: ir.Value | None, end: ir.Value) -> ir.Value:
        return self("Range", start or self.integer(0), end, self.integer(1))

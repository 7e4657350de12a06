"""`QuantizedGraph`: a quantized model before it is written in any file format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from quantline.quantize.plan import Plan
from quantline.quantize.weights import RoundedWeight
from quantline.targets.schema import Target


@dataclass(frozen=True)
class QuantizedGraph:
    """The float graph with every decision about it. A writer only spells these out.

    Nodes and weights are keyed by id: the node's name, or inside an If, Loop or Scan the scoped
    id that `nodes_by_id` gives. Tensors are keyed by name.
    """

    model: ir.Model  # the prepared float graph, after equalization; flat, for integers
    target: Target
    plan: Plan  # each node's precision and reason, and each tensor's grid
    weights: Mapping[str, RoundedWeight]  # final, with each bias as its kernel takes it
    recurrent: Mapping[str, Sequence[RoundedWeight]] = field(default_factory=dict)  # W, then R

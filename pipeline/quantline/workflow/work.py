"""Counts a quantized model's work as the request's target would run it."""

from collections.abc import Collection

import onnx_ir as ir

from quantline.signature import Feed
from quantline.verify.work import Work, count_work
from quantline.workflow.export import as_shipped
from quantline.workflow.request import Request


def work_of(request: Request, model: ir.Model, feed: Feed, integer_nodes: Collection[str]) -> Work:
    """`integer_nodes` count only where onnxruntime's kernels say nothing about the target."""
    libraries = request.config.model_parameters.custom_op_library
    told = None if request.target.runs_in_onnxruntime else integer_nodes
    return count_work(as_shipped(request, model), feed, libraries, told)

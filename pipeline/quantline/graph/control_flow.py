"""Lays the bodies of If, Loop and Scan out in the main graph, and puts them back.

In a *flat* model, a body's nodes stand among the others, so whatever reads or edits a graph treats
them alike. Two nodes of our own domain mark where they belong:

- An *entry* for each body takes its parent body's marker, its owner's inputs, and what the body
  captures. It gives its own marker, the body's inputs, and a new name for each captured tensor.
- The *owner* keeps its name, its type and its results. It takes each body's marker and results.

So a tensor enters or leaves a body only through those two, and a node lies in the body of its
inputs. Constants belong to no body. No runtime knows this form, so it is nested again to be run.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantline.graph.editing import Builder, attribute, is_op, made_by, name_of
from quantline.graph.large import is_large

_DOMAIN, _ENTRY, _SEPARATOR = "quantline.flat", "Body", "::"
_SCOPE = re.compile(r"^.*::(then_branch|else_branch|body)::", re.DOTALL)
Scope = ir.Node | None  # a body's entry; None is the main graph


@dataclass(frozen=True)
class Body:
    """One body of a flat model."""

    entry: ir.Node
    results: Sequence[ir.Value]

    @property
    def attribute_name(self) -> str:
        return str(attribute(self.entry, "attribute"))

    @property
    def operands(self) -> list[ir.Value | None]:
        """The inputs of its owner. Clean-up drops those at the end that are left out."""
        count = attribute(self.entry, "operands")
        return [*self.entry.inputs[1:], *[None] * count][:count]

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return self.entry.outputs[1 : 1 + attribute(self.entry, "inputs")]

    @property
    def captured(self) -> dict[ir.Value, ir.Value]:
        """For each captured tensor as the body knows it, the outer one."""
        outer = filter(None, self.entry.inputs[1 + len(self.operands) :])
        return dict(zip(self.entry.outputs[1 + len(self.inputs) :], outer, strict=True))


def is_entry(node: ir.Node | None) -> bool:
    return node is not None and (node.domain, node.op_type) == (_DOMAIN, _ENTRY)


def is_owner(node: ir.Node) -> bool:
    return node.domain == _DOMAIN and node.op_type != _ENTRY


def is_flat(model: ir.Model) -> bool:
    return _DOMAIN in model.opset_imports


def unscoped(node_id: str) -> str:
    """Return the name that a node of a flat model has in its own graph."""
    return _SCOPE.sub("", node_id)


def scope_text(node_id: str) -> str:
    """Return the start of the id that names the node's body. It is empty in the main graph."""
    return node_id.removesuffix(unscoped(node_id))


def bodies_of(owner: ir.Node) -> list[Body]:
    values = list(filter(None, owner.inputs))
    size = len(values) // (2 if owner.op_type == "If" else 1)
    parts = [values[start : start + size] for start in range(0, len(values), size)]
    return [Body(entry, results) for marker, *results in parts if (entry := marker.producer())]


def outermost(value: ir.Value) -> ir.Value:
    """Return the tensor that a body has captured under this name, or else the value itself."""
    entry = value.producer()
    outer = Body(entry, ()).captured.get(value) if entry and is_entry(entry) else None
    return value if outer is None else outermost(outer)


def nodes_by_id(graph: ir.Graph, scope: str = "") -> Iterator[tuple[str, ir.Node]]:
    """Yield the nodes of a nested graph, each with the name that it has in the flat one.

    A node of the main graph has its name for an id. One in a body has `owner::attribute::name`.
    """
    for node in graph:
        yield (node_id := f"{scope}{node.name}"), node
        for item in node.attributes.values():
            if item.type == ir.AttributeType.GRAPH:
                yield from nodes_by_id(item.as_graph(), _SEPARATOR.join((node_id, item.name, "")))


def names_in(node: ir.Node, scope: Scope) -> list[str]:
    """Return the name that the node has in the user's file, and its owners' names and types."""
    keys = ("owner", "owner_type")
    return [
        unscoped(name_of(node)),
        *(attribute(entry, key) for entry in path_to(scope) for key in keys),
    ]


def scopes_of(model: ir.Model) -> dict[ir.Node, Scope]:
    """Return the body that each node lies in. One that reads only constants joins its readers."""
    scopes: dict[ir.Node, Scope] = {}
    for node in model.graph:
        if is_entry(node):
            scopes[node] = _parent(node)
        elif is_owner(node):
            scopes[node] = _parent(bodies_of(node)[0].entry)
        else:
            for value in filter(None, node.inputs):
                if value.is_graph_input():
                    scopes[node] = None
                elif (maker := value.producer()) in scopes:
                    scopes[node] = maker if is_entry(maker) else scopes[maker]
    for node in reversed(model.graph):
        if node not in scopes:
            scopes[node] = _common(_reading_scopes(node.outputs, scopes))
    return scopes


def unreached_bodies(model: ir.Model, unseen: Collection[str]) -> dict[str, list[str]]:
    """Return the nodes of each outermost body in which one of the `unseen` tensors is made."""
    scopes, found = scopes_of(model), dict[str, list[str]]()
    makers = (node for node in model.graph if any(value.name in unseen for value in node.outputs))
    entries = {node if is_entry(node) else scopes[node] for node in makers}
    for node in model.graph:
        if entry := next((one for one in path_to(scopes[node]) if one in entries), None):
            found.setdefault(name_of(entry), []).append(name_of(node))
    return found


def flattened(model: ir.Model) -> ir.Model:
    """Return a flat copy, or the model itself if it has no control flow."""
    if not any(map(_has_bodies, model.graph)):
        return model
    model = model.clone()
    model.opset_imports[_DOMAIN] = 1
    builder, graph = Builder(model), model.graph
    taken = set(ir.convenience.create_value_mapping(graph, include_subgraphs=False))
    flattener = _Flattener(builder, taken)
    for owner in list(filter(_has_bodies, graph)):
        flattener.lay_out(owner, None)
    return model


class _Flattener:
    def __init__(self, builder: Builder, taken: set[str]) -> None:
        self._builder, self._graph, self._taken = builder, builder.graph, taken

    def lay_out(self, owner: ir.Node, parent_marker: ir.Value | None, name: str = "") -> None:
        """`name` is the owner's own, if that differs from its id."""
        ends: list[ir.Value] = []
        for item in [a for a in owner.attributes.values() if a.type == ir.AttributeType.GRAPH]:
            del owner.attributes[item.name]
            ends += self._move_body(owner, name or name_of(owner), item, parent_marker)
        owner.domain = _DOMAIN
        owner.resize_inputs(len(ends))
        for position, value in enumerate(ends):
            owner.replace_input_with(position, value)

    def _move_body(
        self, owner: ir.Node, owner_name: str, item: ir.Attr, parent_marker: ir.Value | None
    ) -> list[ir.Value]:
        body, entry_id = item.as_graph(), f"{owner.name}{_SEPARATOR}{item.name}"
        within = {body, *body.subgraphs()}
        read = [v for node in body.all_nodes() for v in node.inputs] + [*body.outputs]
        outer = [v for v in dict.fromkeys(read) if v and v.graph not in within]
        outer = [value for value in outer if not value.is_initializer()]
        renamed = {value: self._like(value) for value in (*body.inputs, *outer)}
        for node in body.all_nodes():
            for position, value in enumerate(node.inputs):
                if value in renamed:
                    node.replace_input_with(position, renamed[value])
        nodes, results = list(body), [renamed.get(value, value) for value in body.outputs]
        constants = list(body.initializers.values())
        body.outputs.clear()
        body.initializers.clear()
        body.remove(nodes)
        for value in (*constants, *(v for node in nodes for v in node.outputs if v.name)):
            value.name = self._free(name_of(value))
        for value in constants:
            self._graph.register_initializer(value)
        counts = {"operands": len(owner.inputs), "inputs": len(body.inputs)}
        marker = ir.val(self._free(entry_id), ir.DataType.BOOL, [])
        entry = ir.node(
            _ENTRY,
            [parent_marker, *owner.inputs, *outer],
            {"owner": owner_name, "owner_type": owner.op_type, "attribute": item.name, **counts},
            domain=_DOMAIN,
            outputs=[marker, *renamed.values()],
            name=entry_id,
        )
        self._graph.insert_before(owner, [entry, *nodes])
        for node in nodes:
            name, node.name = name_of(node), f"{entry_id}{_SEPARATOR}{node.name}"
            if _has_bodies(node):
                self.lay_out(node, marker, name)
        return [marker, *results]

    def _like(self, value: ir.Value) -> ir.Value:
        shape = None if value.shape is None else value.shape.copy()
        return ir.Value(name=self._free(name_of(value)), type=value.type, shape=shape)

    def _free(self, name: str) -> str:
        """Bodies may use the same names, which must differ in one graph."""
        name = self._builder.free_name(name) if name in self._taken else name
        self._taken.add(name)
        return name


def nested(model: ir.Model) -> ir.Model:
    """Return a copy of a flat model in standard ONNX, or any other model itself."""
    if not is_flat(model):
        return model
    model = model.clone()
    del model.opset_imports[_DOMAIN]
    scopes, graph, builder = scopes_of(model), model.graph, Builder(model)
    members: dict[Scope, list[ir.Node]] = {}
    for node in graph:
        members.setdefault(scopes[node], []).extend([node] * (not is_entry(node)))
    # A runtime shares only the main graph's weights with us, which a large model needs.
    constants = () if is_large(model) else list(graph.initializers.values())
    homes = {value: _common(_reading_scopes([value], scopes)) for value in constants}
    for owner in [node for node in graph if is_owner(node)]:  # the inner ones come first
        bodies = bodies_of(owner)
        operands = bodies[0].operands
        for body in bodies:
            own = [value for value, home in homes.items() if home is body.entry]
            inner = _as_graph(body, members.get(body.entry, []), own, builder)
            owner.attributes.add(ir.AttrGraph(body.attribute_name, inner))
        owner.domain = ""
        owner.resize_inputs(len(operands))
        for position, value in enumerate(operands):
            owner.replace_input_with(position, value)
        for body in bodies:
            body.entry.resize_inputs(0)
            graph.remove(body.entry)
    return model


def _as_graph(
    body: Body, nodes: list[ir.Node], constants: list[ir.Value], builder: Builder
) -> ir.Graph:
    inputs = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in body.inputs]
    replaced = dict(zip(body.inputs, inputs, strict=True)) | body.captured
    for old, new in replaced.items():
        old.replace_all_uses_with(new)
    nodes, results = list(nodes), list[ir.Value]()
    for given in body.results:
        value = replaced.get(given, given)
        if value.producer() not in nodes or value in results:  # a body must make each result
            value = builder.op("Identity", [value], f"{value.name}_result")
            value.type, value.shape = given.type, given.shape
            nodes.append(value.producer())  # type: ignore[arg-type]
        if value.type is None and (pair := made_by(value, "DequantizeLinear")):
            value.dtype = pair.inputs[1].dtype  # type: ignore[union-attr, assignment]
        results.append(value)
    builder.graph.remove(nodes)
    for node in nodes:
        node.name = unscoped(name_of(node))
    for value in constants:
        del builder.graph.initializers[name_of(value)]
    return ir.Graph(inputs, results, nodes=nodes, initializers=constants, name=body.entry.name)


def _has_bodies(node: ir.Node) -> bool:
    return is_op(node, "If", "Loop", "Scan")


def _parent(entry: ir.Node) -> Scope:
    marker = entry.inputs[0]
    return marker.producer() if marker else None


def _reading_scopes(values: Sequence[ir.Value], scopes: dict[ir.Node, Scope]) -> Iterator[Scope]:
    for value in values:
        yield from [None] * value.is_graph_output()
        for node in value.consumers():
            if is_owner(node):
                yield from (body.entry for body in bodies_of(node) if value in body.results)
            else:
                yield scopes[node]


def _common(scopes: Iterator[Scope]) -> Scope:
    """Return the innermost body that holds them all."""
    paths = [path_to(scope) for scope in set(scopes)]
    shared = [entries[0] for entries in zip(*paths, strict=False) if len(set(entries)) == 1]
    return shared[-1] if shared else None


def path_to(scope: Scope) -> list[ir.Node]:
    """Return the entries of the bodies around a scope, the outermost first, and its own."""
    return [*path_to(_parent(scope)), scope] if scope else []

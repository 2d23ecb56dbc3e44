"""Signatures that list other tensors than their subgraph's inputs and outputs.

LiteRT loads these. Its interpreter reads and writes the listed tensors, though it may have reused
their memory, and `CompiledModel` ignores the stray names and uses the subgraph's own ports.
"""

from collections import defaultdict

from tac_opt.graph.use_def import UseDef
from tac_opt.model import Model, Signature, Subgraph, Tensor, by_name

Ports = dict[str, Tensor]


def mend_signatures(model: Model) -> bool:
    """Makes every listed tensor a port, or else drops its name. Says whether any was stray."""
    by_subgraph: defaultdict[int, list[Signature]] = defaultdict(list)
    for signature in model.signatures:
        by_subgraph[signature.subgraph].append(signature)
    stray = [n for n, listed in by_subgraph.items() if _has_strays(model.subgraphs[n], listed)]
    called = set(model.called_by(op for _, op in model.all_ops())) if stray else set()
    for index in stray:
        graph, signatures = model.subgraphs[index], by_subgraph[index]
        for signature in signatures:
            signature.inputs = _with_unlisted(signature.inputs, graph.inputs, "input")
            signature.outputs = _with_unlisted(signature.outputs, graph.outputs, "output")
        if index not in called:  # an op passes its callee a fixed number of values
            _add_ports(graph, signatures)
        inputs, outputs = set(graph.inputs), set(graph.outputs)
        for signature in signatures:
            signature.inputs = {name: t for name, t in signature.inputs.items() if t in inputs}
            signature.outputs = {name: t for name, t in signature.outputs.items() if t in outputs}
    return bool(stray)


def _has_strays(graph: Subgraph, signatures: list[Signature]) -> bool:
    inputs, outputs = set(graph.inputs), set(graph.outputs)
    return any({*s.inputs.values()} - inputs or {*s.outputs.values()} - outputs for s in signatures)


def _add_ports(graph: Subgraph, signatures: list[Signature]) -> None:
    """An input must be read and get its value nowhere else. An output must have a value."""
    uses = UseDef(graph.ops)
    valued = {tensor for op in graph.ops for tensor in op.outputs}.union(graph.inputs)
    fed = dict.fromkeys(tensor for entry in signatures for tensor in entry.inputs.values())
    graph.inputs += [t for t in fed if uses.readers(t) and t not in valued and not t.is_constant]
    valued.update(graph.inputs)
    returned = set(graph.outputs)
    asked = dict.fromkeys(t for e in signatures for t in e.outputs.values() if t not in returned)
    graph.outputs += [t for t in asked if t in valued or t.is_constant or t.is_variable]


def _with_unlisted(named: Ports, ports: list[Tensor], side: str) -> Ports:
    """Where a stray tensor is listed, `CompiledModel` offers the other ports by their own names."""
    listed = set(named.values())
    if listed.issubset(ports):
        return named
    named = dict(named)
    for name, tensor in by_name(ports, side).items():
        if tensor not in listed:
            while name in named:
                name += "_"
            named[name] = tensor
    return named

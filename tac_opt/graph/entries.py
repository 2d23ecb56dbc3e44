"""The parts of a model that its entry points reach."""

from dataclasses import replace

from tac_opt.base import InputError, suggest
from tac_opt.model import Model, Signature, Subgraph


def reached_by(model: Model, entry: Signature) -> set[int]:
    """The subgraphs that a call may run."""
    return {entry.subgraph, *model.called_by(model.subgraphs[entry.subgraph].ops)}


def only_signature(model: Model, key: str) -> Model:
    """The other subgraphs stay as empty ones, so that every op keeps its place."""
    entries = {entry.key: entry for entry in model.entries()}
    if key not in entries:
        raise InputError(f"--signature: the model has no {key!r}; {suggest(key, entries)}")
    if len(entries) == 1:
        return model
    kept = reached_by(model, entries[key])
    graphs = [
        graph if number in kept else Subgraph(graph.name, [], [], [])
        for number, graph in enumerate(model.subgraphs)
    ]
    return replace(model, subgraphs=graphs, signatures=[entries[key]])

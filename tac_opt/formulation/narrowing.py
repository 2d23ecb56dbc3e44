"""The ranges that give float ops their integer forms."""

from __future__ import annotations

from collections.abc import Mapping

from tac_opt.graph.dataflow import Dataflow
from tac_opt.model import Tensor
from tac_opt.transforms.cleanup import Form
from tac_opt.transforms.precision.narrow import Span

_MOVES = ("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "TILE", "BROADCAST_TO")


def spans_in(
    form: Form, stored: Dataflow, seen: Mapping[tuple[int, int], Span]
) -> dict[Tensor, Span]:
    """The ranges of a form's tensors. `seen` has those of the input's, by subgraph and index."""
    graphs, (flow, op_map) = form.flow.model.subgraphs, form
    spans = {graphs[n].tensors[index]: span for (n, index), span in seen.items() if graphs[n].ops}
    if not op_map.changes:
        return spans
    places = stored.places()
    for number, op in enumerate(flow.ops):
        origin = op_map.origins[number]
        old, found = stored.ops[origin], []
        if op_map.carriers[origin] == number and old.type == op.type:
            found = [seen.get((places[origin][0], tensor.index)) for tensor in old.outputs]
        elif op.type in _MOVES and op.operands:
            found = [spans.get(op.operands[0])]
        for tensor, span in zip(op.outputs, found, strict=False):
            if span is not None:
                spans.setdefault(tensor, span)
    return spans

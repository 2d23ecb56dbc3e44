"""Marks for the NPUs behind LiteRT's compiler plug-ins.

A plug-in makes a partition of each run of consecutive ops that it takes, and never takes what is
inside an `odml.cpu_call`. `odml.npu_call` is not used: it would skip the vendor's validator.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from tac_opt.graph.calls import CPU_CALL
from tac_opt.graph.extraction import interfaces
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.steering import npu_claims
from tac_opt.model import COMPOSITE, Op, Subgraph
from tac_opt.schemas.plan import Mark
from tac_opt.steering.stages import Stage
from tac_opt.transforms.rewrites.weighted import EnsureBiasForConv2d

_OPTIONAL_BIAS = ("DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_NO_ATTRIBUTES = b"\0\0\1\0\0$\1"  # an empty flexbuffer map


def hide_from_plugin(
    npu: Hardware, stages: Sequence[Stage], subgraph: int, graphs: list[Subgraph]
) -> tuple[list[Op], list[Mark]]:
    """The subgraph's ops. The bodies of the calls among them are added to `graphs`."""
    claims, runs = npu_claims(npu), list(_runs(stages, npu.name))
    whole = replace(graphs[subgraph], ops=[op for _, ops in runs for op in ops])
    ops, marks = [], []
    ports = interfaces(whole, [run for _, run in runs])
    for (may_hide, run), (inputs, outputs) in zip(runs, ports, strict=True):
        if not (may_hide and any(map(claims, run))):
            ops += run
            continue
        returned = [op.outputs[0] for op in run if op.is_weight_op]
        outputs += [tensor for tensor in returned if tensor in whole.outputs]
        # A composite needs an input, and is dropped unless it has an output.
        inputs = inputs or [tensor for op in run for tensor in op.operands][:1]
        outputs = outputs or list(run[-1].outputs)
        options = {"name": CPU_CALL.encode(), "composite_attributes": _NO_ATTRIBUTES}
        call = {**options, "decomposition_subgraph_index": len(graphs)}
        ops.append(Op(COMPOSITE, tuple(inputs), tuple(outputs), call))
        marks.append(Mark("cpu_call", subgraph, run[0].name, 0.0))
        passed = {tensor: replace(tensor, data=None) for tensor in inputs if tensor.data}
        body = [_without_gap(op).with_tensors(passed) for op in run]
        graphs.append(Subgraph(CPU_CALL, body, [passed.get(t, t) for t in inputs], outputs))
    return ops, marks


def _without_gap(op: Op) -> Op:
    """Where LiteRT inlines a composite, it takes an absent bias for another tensor."""
    if op.type == "CONV_2D" and not (rewrite := EnsureBiasForConv2d()).mismatch(op):
        return rewrite.build(op)[0]
    is_last_absent = op.type in _OPTIONAL_BIAS and op.inputs[-1:] == (None,)
    return replace(op, inputs=op.inputs[:-1]) if is_last_absent else op


def _runs(stages: Sequence[Stage], npu: str) -> Iterator[tuple[bool, list[Op]]]:
    ops = [(device != npu and _may_move(op), op) for device, own in stages for op in own]
    for may_hide, run in groupby(ops, lambda pair: pair[0]):
        yield may_hide, [op for _, op in run]


def _may_move(op: Op) -> bool:
    """Control flow and state stay where the runtime keeps their order. No plug-in takes them."""
    has_state = any(tensor.is_variable or tensor.dtype == "resource" for tensor in op.tensors)
    return not has_state and (op.type == COMPOSITE or not op.called_subgraphs)

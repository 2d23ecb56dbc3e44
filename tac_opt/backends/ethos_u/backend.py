"""The Ethos-U's side of the `Backend` interface. It needs no marks, since `--compile` divides."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from tac_opt.backends.backend import Backend, StockTool
from tac_opt.backends.claims import takes
from tac_opt.backends.compiler import Toolchain
from tac_opt.backends.marked_file import MarkedFile
from tac_opt.backends.runtimes import MICRO, micro_lines
from tac_opt.graph.dataflow import Dataflow, trace
from tac_opt.graph.state import is_stateful
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Model, Op, Tensor
from tac_opt.schemas.plan import Compilation

# The operand that holds a result's size, which Vela takes from the file's stored shape instead.
_SIZE_OPERANDS = {
    **dict.fromkeys(["RESHAPE", "EXPAND_DIMS", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], 1),
    "TRANSPOSE_CONV": 0,
}


class _StockVela(StockTool):
    def as_read(self, flow: Dataflow, device: Hardware) -> Dataflow:
        """It reads no computed sizes."""
        if not (settled := {t: replace(t, dynamic=False) for t in flow.activations if t.dynamic}):
            return flow

        def with_stored_sizes(op: Op) -> Op:
            if op.is_weight_op:
                return op
            op = op.with_tensors(settled)
            size = op.input(_SIZE_OPERANDS[op.type]) if op.type in _SIZE_OPERANDS else None
            if size is None or size.is_constant:
                return op
            constant = Tensor.constant(size.name, np.ones(size.elements, "int32"))
            return sized if takes(device, sized := op.with_tensors({size: constant})) else op

        graphs = [
            replace(
                graph,
                ops=[*map(with_stored_sizes, graph.ops)],
                outputs=[settled.get(tensor, tensor) for tensor in graph.outputs],
            )
            for graph in flow.model.subgraphs
        ]
        return trace(replace(flow.model, subgraphs=graphs))

    def dropped(self, stored: Dataflow, read: Dataflow) -> set[int]:
        """What nothing needs. It keeps the computed size of a TRANSPOSE_CONV, unread."""
        needed = set(read.producers[read.reads[read.reads[:, 1] == read.caller, 0]].tolist())
        for number, op in reversed([*enumerate(read.ops)]):
            if number in needed or op.called_subgraphs or is_stateful(op):
                graph = stored if op.type == "TRANSPOSE_CONV" else read
                needed.update([number, *graph.predecessors[number]])
        return set(range(len(read.ops))) - needed


class EthosU(Backend):
    name = "vela"
    runtimes = (MICRO,)
    precisions = ()
    rule_sets = ("ethos-u55",)
    stock = _StockVela()

    @cached_property
    def toolchain(self) -> Toolchain:
        from tac_opt.backends.ethos_u.compiler import VelaToolchain

        return VelaToolchain()

    def unseen_subgraphs(self, model: Model) -> range:
        return range(1, len(model.subgraphs))

    def snippets(self, compilation: Compilation | None) -> dict[str, str]:
        sram = compilation.sram_bytes if compilation else None
        arena = "Vela's SRAM figure" if sram is None else f"{sram:,} bytes"
        lines = micro_lines(f"{arena}, and some more for TFLite Micro itself")
        return {"C++": f"resolver.AddEthosU();  // beside the ops that stay on the CPU\n{lines}"}

    def uncompiled_warning(self, file: MarkedFile, device: Hardware) -> str | None:
        if file.partition_count(device.name) == sum(map(len, file.stages)):
            return None
        return "Vela would divide this file afresh; add --compile to make it follow the plan"

"""Makes Vela follow a plan.

Vela takes every op that it can, in an order of its own. So it gets a model in which each CPU
stretch is one custom op, which must run between two partitions. Afterwards the real ops return, in
the places that Vela's memory plan has kept for them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tac_opt.backends.marked_file import Stage
from tac_opt.base.isolation import NativeError
from tac_opt.graph.extraction import interfaces, is_fed
from tac_opt.hardwares.micro_arena import MEMORY_PLAN
from tac_opt.model import Buffer, Model, Op, Subgraph, Tensor
from tac_opt.tflite.writer import ALIGNMENT, number_tensors

NPU_OP = "ethos-u"
_STRETCH = "tac-opt-stretch-"
_UNPLANNED = -1  # TFLite Micro then finds a place


class Disguise:
    """Only the first subgraph has NPU ops."""

    def __init__(self, model: Model, stages: Sequence[Stage], npu: str) -> None:
        self._model, self._graph = model, model.subgraphs[0]
        self._stretches: dict[str, list[Op]] = {}
        self._inner: dict[Tensor, dict[Tensor, int]] = {}  # by workspace, offsets within it
        ops: list[Op] = []
        inputs, outputs = self._graph.inputs, self._graph.outputs
        before: list[Tensor] = []
        ports = interfaces(self._graph, [stage.ops for stage in stages])
        for number, (stage, (reads, writes)) in enumerate(zip(stages, ports, strict=True)):
            if stage.device == npu:
                ops += stage.ops
                before = writes
                continue
            reads, writes = list(filter(is_fed, reads)), list(filter(is_fed, writes))
            if not number:
                # As the maker of the inputs, it comes before every NPU op.
                writes += dict.fromkeys(inputs)
                reads = inputs = [Tensor("start", "int8", (1,))]
            workspace = self._workspace(stage.ops, {*writes})
            outputs = [*outputs, workspace] if number == len(stages) - 1 else outputs
            self._stretches[code := f"{_STRETCH}{number}"] = stage.ops
            reads = list(dict.fromkeys([*reads, *before]))
            ops.append(Op("CUSTOM", tuple(reads), (*writes, workspace), custom_code=code))
        # Tensors are known again by name, and stored names may repeat.
        graph = Subgraph("main", ops, inputs, [t for t in outputs if is_fed(t)])
        new = {t: replace(t, name=f"t{n}") for t, n in number_tensors(graph).items()}
        self._originals = {renamed.name: tensor for tensor, renamed in new.items()}
        self.model = Model([graph]).with_tensors(new)

    def _workspace(self, ops: list[Op], shared: set[Tensor]) -> Tensor:
        offsets = _first_fit(ops, shared)
        size = max((offset + _padded(t) for t, offset in offsets.items()), default=ALIGNMENT)
        workspace = Tensor("workspace", "int8", (max(size, ALIGNMENT),))
        self._inner[workspace] = offsets
        return workspace

    def leftovers(self, compiled: Model) -> tuple[list[str], int]:
        """The names of the NPU's ops that Vela refused, and the count of its partitions."""
        ops = compiled.subgraphs[0].ops
        left = [op for op in ops if op.kind != NPU_OP and op.kind not in self._stretches]
        names = [self._originals.get(op.name, op).name for op in left]
        return names, sum(op.kind == NPU_OP for op in ops)

    def restored(self, compiled: Model) -> Model:
        """The compiled model, with the CPU's ops and the input's signatures and metadata."""
        graph, record = compiled.subgraphs[0], dict(compiled.metadata).get(MEMORY_PLAN)
        if record is None or {op.kind for op in graph.ops} != {NPU_OP, *self._stretches}:
            raise NativeError("Vela's result lacks its memory plan or a CPU op; use Vela 5.2")
        header, planned = np.split(np.frombuffer(record.load(), "<i4"), [3])
        fed = (tensor for tensor in graph.tensors if tensor.data is None)
        known = {t: self._originals[t.name] for t in fed if t.name in self._originals}
        offsets = {known.get(t, t): int(planned[t.index]) for t in graph.tensors}
        for workspace, inner in self._inner.items():
            if (start := offsets.get(workspace, _UNPLANNED)) != _UNPLANNED:
                offsets |= {tensor: start + offset for tensor, offset in inner.items()}
        stretches = (self._stretches.get(op.kind, [op.with_tensors(known)]) for op in graph.ops)
        ops = [op for stretch in stretches for op in stretch]
        graphs = [replace(self._graph, ops=ops, tensors=[]), *self._model.subgraphs[1:]]
        places = [offsets.get(tensor, _UNPLANNED) for tensor in number_tensors(graphs[0])]
        places += [_UNPLANNED for other in graphs[1:] for _ in number_tensors(other)]
        plan = Buffer.of(np.array([header[0], len(graphs), len(places), *places], "<i4"))
        metadata = [entry for entry in self._model.metadata if entry[0] != MEMORY_PLAN]
        return replace(self._model, subgraphs=graphs, metadata=[*metadata, (MEMORY_PLAN, plan)])


def _first_fit(ops: list[Op], shared: set[Tensor]) -> dict[Tensor, int]:
    """Offsets for the results that only these ops read, the largest first."""
    lives: dict[Tensor, range] = {}
    for step, op in enumerate(ops):
        lives |= {t: range(lives[t].start, step + 1) for t in op.operands if t in lives}
        lives |= {t: range(step, step + 1) for t in op.outputs if is_fed(t) and t not in shared}
    offsets: dict[Tensor, int] = {}
    for tensor in sorted(lives, key=_padded, reverse=True):
        life, offset = lives[tensor], 0
        alive = (t for t in offsets if lives[t].start < life.stop and life.start < lives[t].stop)
        for neighbour in sorted(alive, key=offsets.__getitem__):
            if offset + _padded(tensor) > offsets[neighbour]:
                offset = max(offset, offsets[neighbour] + _padded(neighbour))
        offsets[tensor] = offset
    return offsets


def _padded(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % ALIGNMENT

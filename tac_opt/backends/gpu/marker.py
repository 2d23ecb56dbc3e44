"""Marks a subgraph so that the GPU accelerator takes exactly the planned ops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tac_opt.backends import mark_ops as forms
from tac_opt.backends.gpu.choosing import choose_marks
from tac_opt.backends.gpu.claims import views_of
from tac_opt.backends.gpu.epochs import (
    INPUT,
    Cost,
    Epochs,
    Graph,
    Node,
    Value,
    follows_plan_unmarked,
)
from tac_opt.backends.gpu.lifting import lifted
from tac_opt.backends.marked_file import Marking, Stage
from tac_opt.graph.marks import SHIELD_SLOWDOWN
from tac_opt.graph.op_signature import op_signature
from tac_opt.graph.state import KEPT_IN_ORDER
from tac_opt.hardwares.hardware import Hardware, estimate
from tac_opt.hardwares.spec import HOST
from tac_opt.model import Op, Subgraph, Tensor
from tac_opt.placement import round_price
from tac_opt.schemas.plan import Mark
from tac_opt.transforms.passes.low_rank import rank_of


class _Hiding(NamedTuple):
    kind: str
    cost: Cost


@dataclass
class _Marked:
    stages: list[Stage]
    marks: list[Mark]
    graphs: list[Subgraph]


class GpuMarker:
    """Works on *units*: single ops, and an NPU's partitions, which its compiler makes one op."""

    def __init__(self, gpu: Hardware, file: Marking) -> None:
        self._gpu, self._views, self._file, self._kinds = gpu, views_of(gpu), file, file.kinds
        self._verdicts: dict[object, tuple[bool, ...]] = {}
        self._hidings: dict[object, _Hiding | None] = {}
        self._signature = cache(op_signature)
        self._copies: dict[object, tuple[float, bool]] = {}

    def mark(self, subgraph: int) -> bool:
        """Changes the file's stages, and adds to its marks and graphs. False if none will do."""
        file = self._file
        stages, marks = self._apart_from_npu(subgraph)
        units = [
            Stage(device, unit_ops)
            for device, ops in stages
            for unit_ops in ([[op] for op in ops] if device in (HOST, self._gpu.name) else [ops])
        ]
        if marks and "fence" not in self._kinds:
            return False
        file.stages[subgraph] = stages
        file.marks += marks
        claims, (bare, tensors) = [self._claims(unit) for unit in units], self._graph(units)
        if not units or _follows_plan(bare, claims):
            return True
        hidings = {n: h for n, unit in enumerate(units) if (h := self._hiding(unit))}
        doubtful = {number for number, by_view in enumerate(claims) if len(set(by_view)) > 1}
        # Marks for one view may hold under the others too. If not, hiding settles the doubts.
        attempts = [(view, set[int]()) for view in _views(claims)]
        attempts += [(attempts[0][0], doubtful)] * bool(doubtful and doubtful <= hidings.keys())
        results: list[tuple[Cost, _Marked]] = []
        priced = self._priced(bare, tensors, hidings)
        for view, hidden in attempts:
            graph = _viewed(priced, view)
            if epochs := choose_marks(graph, int(graph.nodes[0].claimed), hidden):
                marked = self._marked(subgraph, units, tensors, epochs)
                new_claims = [*map(self._claims, marked.stages)]
                if _follows_plan(self._graph(marked.stages)[0], new_claims):
                    results.append((epochs.cost, marked))
                    if not (epochs.cost.shields or epochs.cost.versions):
                        break
        if not results:
            return False
        _, best = min(results, key=lambda result: result[0])
        file.stages[subgraph], file.graphs = best.stages, best.graphs
        file.marks += best.marks
        return True

    def _apart_from_npu(self, subgraph: int) -> tuple[list[Stage], list[Mark]]:
        """LiteRT fails on a tensor that two accelerators touch, unless they have a type of buffer
        in common. So the second to touch one gets a copy from the CPU."""
        owners: dict[Tensor, str] = {}
        copies: dict[Tensor, Tensor] = {}
        apart, marks = [], []
        for device, ops in self._file.stages[subgraph]:
            tensors = [] if device == HOST else [t for op in ops for t in op.tensors]
            foreign = [t for t in tensors if owners.setdefault(t, device) != device]
            shared = dict.fromkeys(filter(forms.can_fence, foreign))
            for tensor in (tensor for tensor in shared if tensor not in copies):
                apart.append(Stage(HOST, fence := forms.fence(tensor)))
                copies[tensor] = fence[-1].outputs[0]
                marks.append(Mark("fence", subgraph, tensor.name, 2 * self._copying(tensor)[0]))
            new = {tensor: copies[tensor] for tensor in shared}
            apart.append(Stage(device, [forms.renewed(op, new) for op in ops]))
        return apart, marks

    def _claims(self, unit: Stage) -> tuple[bool, ...]:
        """By view."""
        op, count = unit.ops[0], len(self._views)
        if unit.device not in (HOST, self._gpu.name) or _unpacks_halves(op):
            return (False,) * count
        if unit.device != HOST:
            return (not op.is_weight_op or self._views[0](op),) * count
        if (key := self._signature(op)) not in self._verdicts:
            self._verdicts[key] = tuple(claims(op) for claims in self._views)
        return self._verdicts[key]

    def _graph(self, units: list[Stage]) -> tuple[Graph, list[Tensor]]:
        """With every node claimed, and no way to mark it. Also returns each value's tensor."""
        producers = {t: n for n, unit in enumerate(units) for op in unit.ops for t in op.outputs}
        numbers: dict[Tensor, int] = {}
        nodes = []
        for number, unit in enumerate(units):
            read = [t for op in unit.ops for t in op.inputs if t and not (t.data or t.external)]
            outer = [t for t in dict.fromkeys(read) if producers.get(t) != number]
            reads = tuple([numbers.setdefault(tensor, len(numbers)) for tensor in outer])
            op, planned = unit.ops[0], unit.device != HOST
            rides_along = len(unit.ops) == 1 and _unpacks_halves(op)
            # A RESHAPE that only its rank keeps on the CPU is no choice of the plan, unless the
            # user has pinned ops. A GPU that takes rank 5 may have it, which saves hiding it.
            is_free = not (planned or self._file.is_pinned)
            may_join = is_free and op.type == "RESHAPE" and rank_of(op) == 5
            nodes.append(Node(reads, True, planned, None, _is_ordered(unit), rides_along, may_join))
        return Graph(nodes, [Value(producers.get(t, INPUT)) for t in numbers]), list(numbers)

    def _is_claimed(self, op: Op) -> bool:
        return any(self._claims(Stage(HOST, [op])))

    def _price(self, op: Op) -> float:
        host = self._gpu.host
        return round_price(estimate(op, host) * host.op_scale(op))

    def _hiding(self, unit: Stage) -> _Hiding | None:
        op = unit.ops[0]
        if unit.device != HOST or not self._is_claimed(op):
            return None
        if (key := self._signature(op)) not in self._hidings:
            self._hidings[key] = self._cheapest_hiding(op)
        return self._hidings[key]

    def _cheapest_hiding(self, op: Op) -> _Hiding | None:
        lift = lifted(op, {}) if "lift" in self._kinds else None
        lift = lift if lift and not any(map(self._is_claimed, lift.ops)) else None
        price = math.fsum(map(self._price, lift.before + lift.after)) if lift else 0
        if lift and lift.op.version == op.version:
            return _Hiding("lift", Cost(0, 0, 1, price))
        if "version" in self._kinds and forms.outdated(op, self._is_claimed):
            return _Hiding("version", Cost(0, 1, 1))
        if lift:
            return _Hiding("lift", Cost(0, 1, 1, price))
        if "shield" not in self._kinds:
            return None
        if op.type == "CUSTOM" or any(tensor.is_variable for tensor in op.operands):
            return None  # only XNNPACK may have its kernel, or its state would be left behind
        return _Hiding("shield", Cost(1, 0, 1, SHIELD_SLOWDOWN * self._price(op)))

    def _priced(self, graph: Graph, tensors: list[Tensor], hidings: dict[int, _Hiding]) -> Graph:
        nodes = [
            node._replace(hiding=hidings[n].cost) if n in hidings else node
            for n, node in enumerate(graph.nodes)
        ]
        pairs = zip(graph.values, tensors, strict=True)
        return Graph(nodes, [Value(v.producer, *self._copying(t)) for v, t in pairs])

    def _copying(self, tensor: Tensor) -> tuple[float, bool]:
        """A value's `copy_price` and `can_link`."""
        if not (forms.can_fence(tensor) and "fence" in self._kinds):
            return math.inf, False
        if (key := (tensor.dtype, tensor.sizes, tensor.is_quantized)) not in self._copies:
            copy = forms.link(tensor)
            can_link = forms.can_reshape(tensor) and all(self._claims(Stage(HOST, [copy])))
            self._copies[key] = self._price(copy), can_link
        return self._copies[key]

    def _marked(
        self, subgraph: int, units: list[Stage], tensors: list[Tensor], epochs: Epochs
    ) -> _Marked:
        """The units with the marks that `epochs` has chosen. The file stays as it is."""
        marked = _Marked([], [], list(self._file.graphs))
        chains = [[tensor] for tensor in tensors]  # by value: after no fence, one, and so on
        twins: dict[Tensor, Tensor] = {}
        copies: dict[Op, Mark] = {}  # the RESHAPEs of lifts
        for number, (device, ops) in enumerate(units):
            fenced = {}
            for value in epochs.graph.nodes[number].reads:
                chain, depth = chains[value], epochs.marks.fences.get((number, value), 0)
                while len(chain) <= depth:
                    needs_link = len(chain) > 1 or not epochs.made_in(value) & 1
                    added = [forms.link(chain[-1])] * needs_link
                    added += forms.fence(added[0].outputs[0] if added else chain[-1])
                    chain.append(added[-1].outputs[0])
                    price = round_price(epochs.graph.values[value].copy_price * len(added))
                    marked.stages += [Stage(HOST, [op]) for op in added]
                    marked.marks.append(Mark("fence", subgraph, chain[0].name, price))
                if depth:
                    fenced[chain[0]] = chain[depth]
            if number in epochs.marks.hidden and (hiding := self._hiding(units[number])):
                kind, price = hiding.kind, round_price(hiding.cost.price)
                marked.marks.append(mark := Mark(kind, subgraph, ops[0].name, price))
                if kind == "lift" and (lift := lifted(ops[0], twins)):
                    ops, mark.cost = lift.ops, 0.0
                    copies |= dict.fromkeys(lift.before + lift.after, mark)
                elif kind == "version" and (later := forms.outdated(ops[0], self._is_claimed)):
                    ops = [later]
                else:
                    ops = [forms.shielded(ops[0], marked.graphs)]
                marked.stages += [Stage(HOST, [op]) for op in ops]
            else:
                marked.stages.append(Stage(device, [forms.renewed(op, fenced) for op in ops]))
        # Between two lifted ops, a tensor need not come down.
        read = {tensor for unit in marked.stages for op in unit.ops for tensor in op.operands}
        read.update(marked.graphs[subgraph].outputs)
        spare = {op for op in copies if op.outputs[0] not in read}
        marked.stages = [unit for unit in marked.stages if unit.ops[0] not in spare]
        for op in (op for op in copies if op not in spare):
            copies[op].cost = round_price(copies[op].cost + self._price(op))
        self._start_with(marked.stages, bool(epochs.marks.start))
        return marked

    def _start_with(self, units: list[Stage], claimed: bool) -> None:
        """The file's first op decides which kind of epoch comes first."""
        made: set[Tensor] = set()
        is_after_effect = False
        for number, unit in enumerate(units):
            is_ready = all(made.isdisjoint(op.operands) for op in unit.ops)
            is_ready &= not (_is_ordered(unit) and is_after_effect)
            if is_ready and set(self._claims(unit)) == {claimed}:
                units.insert(0, units.pop(number))
                return
            made.update(tensor for op in unit.ops for tensor in op.outputs)
            is_after_effect |= _is_ordered(unit)


def _views(claims: list[tuple[bool, ...]]) -> list[tuple[bool, ...]]:
    """The distinct ones, each by unit."""
    return list(dict.fromkeys(zip(*claims, strict=True)))


def _follows_plan(graph: Graph, claims: list[tuple[bool, ...]]) -> bool:
    """As it stands, under every view."""
    return all(follows_plan_unmarked(_viewed(graph, view)) for view in _views(claims))


def _viewed(graph: Graph, claimed: Sequence[bool]) -> Graph:
    nodes = [
        node if claims else node._replace(claimed=False, planned=False)
        for node, claims in zip(graph.nodes, claimed, strict=True)
    ]
    return Graph(nodes, graph.values)


def _is_ordered(unit: Stage) -> bool:
    op = unit.ops[0]
    return op.type in KEPT_IN_ORDER or "resource" in [tensor.dtype for tensor in op.tensors]


def _unpacks_halves(op: Op) -> bool:
    """The GPU reads float16 weights itself, and never counts their DEQUANTIZE."""
    source = op.input(0) if op.type == "DEQUANTIZE" else None
    return bool(source and source.data and source.dtype == "float16")

"""Takes a device's costs from its compiler, for the model's ops and for their other forms."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from statistics import fmean

from tac_opt.backends.compiler import CompileError, Compiler
from tac_opt.base import first_few
from tac_opt.base.clock import Progress
from tac_opt.formulation.forms import Forms
from tac_opt.formulation.recipes import MAX_DEPTH, applies
from tac_opt.graph.dataflow import Dataflow, host_only_reason, trace
from tac_opt.graph.extraction import extract, interfaces
from tac_opt.graph.op_signature import form_key
from tac_opt.measure.measurement import Measurement, op_costs
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.schemas.costs import DeviceCosts, FormCost, Verdict
from tac_opt.transforms.precision.narrow import NARROW_DTYPES, STATISTICS_OPS, Narrower
from tac_opt.transforms.precision.widen import VALUE_IDENTITY_OPS, FloatCopies, can_widen, widen
from tac_opt.transforms.rewrites import BUILT_IN

NPU = "NPU"
# A compiler's verdict and cycles hardly depend on scales, so no calibration data is needed.
_NOMINAL_SPAN = (-1.0, 1.0)


def ask_compiler(model: Model, compiler: Compiler, progress: Progress) -> Measurement:
    """Which ops and forms the NPU takes, with their times if its compiler estimates them."""
    progress(f"Starting {compiler.name}", 0, 1)
    compiler.check()
    if (failure := compiler.model_failure(model)) is not None:
        refused = dict.fromkeys((op for _, op in model.all_ops()), Verdict(refusal=failure))
        costs = DeviceCosts(
            compiler.source, op_costs(model, refused), chip=compiler.chip, failure=failure
        )
        return Measurement({NPU: costs}, [failure])
    inquiry = _Inquiry(model, compiler, progress)
    verdicts = inquiry.ask([graph.ops for graph in model.subgraphs], "as stored")
    warnings = []
    if fatal := [op.describe(n) for n, op in model.all_ops() if op in inquiry.fatal]:
        warnings.append(
            f"{compiler.name} stops on {first_few(fatal)}, so it was given the model in parts; "
            "compile a plan's functions, not the whole model"
        )
    forms = inquiry.forms(verdicts)
    costs = DeviceCosts(compiler.source, op_costs(model, verdicts), chip=compiler.chip, forms=forms)
    return Measurement({NPU: costs}, warnings)


class _Inquiry:
    def __init__(self, model: Model, compiler: Compiler, progress: Progress) -> None:
        self._model, self._compiler, self._progress = model, compiler, progress
        self.fatal: set[Op] = set()  # the ops that stop the compiler

    def forms(self, stored: dict[Op, Verdict]) -> dict[str, FormCost]:
        """Rewrites are asked about only for a refused op, since no plan uses them otherwise."""
        clean = Forms(trace(self._model), []).get(None).flow
        known = set(map(form_key, stored))
        folded = [op for op in clean.ops if form_key(op) not in known]
        asked = self.ask([_side_by_side(folded)], "with shapes folded")
        for dtype, graphs in _retyped_graphs(clean, self._compiler.takes_recent_layers):
            asked |= self.ask(graphs, f"in {dtype}")
        latest, forms = stored | asked, _by_form(asked)
        for _ in range(MAX_DEPTH):
            refused = {form_key(op): op for op, verdict in latest.items() if verdict.refusal}
            parts = [part for op in refused.values() for part in _rewritten(op)]
            unasked = _side_by_side(part for part in parts if form_key(part) not in forms)
            latest = self.ask([unasked], "rewritten")
            forms |= _by_form(latest)
        return forms

    def ask(self, graphs: list[list[Op]], how: str) -> dict[Op, Verdict]:
        """Each graph is compiled alone, without host ops: Vela's tables do not tell them apart."""
        verdicts: dict[Op, Verdict] = {}
        for done, graph in enumerate(graphs):
            self._progress(f"{self._compiler.name}: ops {how}", done, len(graphs))
            placed = [op for op in graph if not op.is_weight_op]
            verdicts |= {op: Verdict(refusal=why) for op in placed if (why := host_only_reason(op))}
            pending = [placed]
            while pending:
                if not (ops := [op for op in pending.pop() if op not in verdicts]):
                    continue
                verdicts |= (found := self._judge(ops, graph))
                # Halve until the op that stops the compiler is alone.
                pending += [ops] if found else [ops[len(ops) // 2 :], ops[: len(ops) // 2]]
        return verdicts

    def _judge(self, ops: list[Op], graph: list[Op]) -> dict[Op, Verdict]:
        """A verdict on every op; if the compiler stops, on the op at fault, where that is known."""
        returned = [tensor for g in self._model.subgraphs for tensor in g.outputs]
        (interface,) = interfaces(Subgraph("", graph, [], returned), [ops])
        inner = {tensor for op in ops for tensor in op.operands}.difference(interface.outputs)
        # Unread results are outputs too, or the compiler would drop their ops.
        piece = extract(self._model, ops, [t for op in ops for t in op.outputs if t not in inner])
        given = piece.subgraphs[0].ops
        try:
            verdicts = dict(zip(given, self._compiler.judge(piece), strict=True))
        except CompileError as error:
            named = given[error.culprit :][:1] if error.culprit is not None else []
            culprits = [op for op in named if op in ops] or (ops if len(ops) == 1 else [])
            self.fatal.update(culprits)
            refusal = f"{self._compiler.name} cannot compile it: {error}"
            return dict.fromkeys(culprits, Verdict(refusal=refusal))
        return {op: _with_its_weights(op, verdicts) for op in ops}


def _with_its_weights(op: Op, verdicts: dict[Op, Verdict]) -> Verdict:
    """A function's file holds the ops that unpack its weights, and a refused one would cut it."""
    for tensor in op.operands:
        while (source := tensor.weight_op) is not None and not verdicts[op].refusal:
            if refusal := verdicts[source].refusal:
                return Verdict(refusal=f"{refusal}, which its weights need")
            tensor = source.operands[0]
    return verdicts[op]


def _side_by_side(ops: Iterable[Op]) -> list[Op]:
    """One op of each form, with activations of its own."""

    def apart(op: Op) -> Op:
        copies: dict[Tensor, Tensor] = {t: replace(t) for t in op.tensors if not t.is_constant}
        return op.with_tensors(copies)

    return [apart(op) for op in {form_key(op): op for op in ops}.values()]


def _by_form(verdicts: dict[Op, Verdict]) -> dict[str, FormCost]:
    """Ops of one form share their mean time, and any one's refusal."""
    alike: dict[str, list[Verdict]] = {}
    for op, verdict in verdicts.items():
        alike.setdefault(form_key(op), []).append(verdict)
    forms = {}
    for key, group in alike.items():
        times = [verdict.us for verdict in group if verdict.us is not None]
        refusal = next((verdict.refusal for verdict in group if verdict.refusal), None)
        forms[key] = FormCost(round(fmean(times), 3) if times and not refusal else None, refusal)
    return forms


def _retyped_graphs(flow: Dataflow, recent: bool) -> Iterator[tuple[str, list[list[Op]]]]:
    """By dtype, each subgraph's ops that can take it. They stay joined, for a compiler to fuse."""
    graphs = [flow.ops[numbers.start : numbers.stop] for numbers in flow.subgraphs]
    as_float = cache(FloatCopies())
    yield "float32", [[widen(op, as_float) for op in ops if can_widen(op)] for ops in graphs]
    spans = {tensor: _NOMINAL_SPAN for tensor in flow.activations if tensor.dtype == "float32"}
    narrower = Narrower(flow.ops, spans, VALUE_IDENTITY_OPS, STATISTICS_OPS, recent)
    for dtype in NARROW_DTYPES:
        retype = cache(partial(narrower.as_integer, dtype=dtype))
        able = [[op for op in ops if narrower.can_narrow(op, dtype)] for ops in graphs]
        yield dtype, [[n for op in ops for n in narrower.narrow(op, dtype, retype)] for ops in able]


def _rewritten(op: Op) -> Iterator[Op]:
    """What every built-in rewrite makes of the op."""
    for rewrite in (kind() for kind in BUILT_IN.values()):
        if applies(rewrite, op):
            yield from rewrite.build(op)

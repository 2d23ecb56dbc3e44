"""The calibration data, and the ranges from it that give float ops their integer forms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tac_opt.base import Clock
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Model, Tensor
from tac_opt.transforms.cleanup import Form
from tac_opt.transforms.precision.narrow import Narrower, Span, WeightStore

if TYPE_CHECKING:
    from tac_opt.float16.survey import Survey
    from tac_opt.runtime.calibration import Calibration
    from tac_opt.runtime.ranges import Range

_MOVES = ("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "TILE", "BROADCAST_TO")
_STOPPED = "stopped"
_Places = Mapping[tuple[int, int], Span]  # by subgraph, and a tensor's index there


@dataclass(frozen=True)
class Precision:
    """The calibration data, what it showed, and the error that the user accepts on it."""

    calibration: Calibration
    spans: _Places | None  # of the input's tensors; None if measuring was stopped
    max_error: float
    clock: Clock
    has_new_ports: bool  # by --io-type. Errors are still against the model without them
    # Every solve of a request shares these.
    weights: WeightStore = field(default_factory=dict)
    known: dict[object, Any] = field(default_factory=dict)  # what was measured on its forms

    @property
    def is_complete(self) -> bool:
        """Whether every form got its ranges, and so all its narrowed candidates."""
        return self.spans is not None and _STOPPED not in self.known

    def narrower(self, form: Form, stored: Dataflow, devices: Sequence[Hardware]) -> Narrower:
        identity = {name for device in devices for name in device.value_identity}
        need_spans = {name for device in devices for name in device.needs_statistics}
        # Other NPUs and TFLite Micro are not known to take the newer layers. A GPU stays in float.
        narrowing = (d for d in devices if d.spec.narrows and not d.rule_set.startswith("gpu"))
        is_recent = all(d.rule_set == "hexagon" or (d.is_cpu and not d.rule_set) for d in narrowing)
        spans = self._spans_in(form, stored)
        return Narrower(form.flow.ops, spans, identity, need_spans, is_recent, self.weights)

    def _spans_in(self, form: Form, stored: Dataflow) -> Mapping[Tensor, Span]:
        """A repair for float16 changes what tensors hold, and inlining adds some that no run has
        seen. So such a form is measured itself."""
        from tac_opt.float16.repair import REPAIRS

        altering, changes = {*REPAIRS, "InlineComposite"}, form.op_map.changes.items()
        altered = frozenset((op, name) for op, names in changes for name in altering & {*names})
        if self.spans is None or not altered:
            return _carried_over(form, stored, self.spans or {})
        model = form.flow.model
        earlier: list[tuple[Model, dict[Tensor, Range]]] = self.known.setdefault(altered, [])
        alike = (_by_name(model, other, ranges) for other, ranges in earlier)
        if (found := next(filter(None, alike), None)) is None:
            with self.clock.stoppable():
                self.clock.report("Calibrating the rewritten model")
                earlier.append((model, found := self.calibration.ranges(model, self.clock)))
        if found is None:
            self.known[_STOPPED] = True
        return _usable(model, found or {})


def _by_name(model: Model, other: Model, ranges: dict[Tensor, Range]) -> dict[Tensor, Range] | None:
    """The `ranges` of a form with the same repairs, unless this one computes more."""
    from tac_opt.runtime.ranges import fill_in

    if model is other:
        return ranges
    counts = Counter(t.name for t in {t for _, op in other.all_ops() for t in op.tensors})
    named = {tensor.name: found for tensor, found in ranges.items() if counts[tensor.name] == 1}
    ops = [op for _, op in model.all_ops()]
    found = {t: named[t.name] for op in ops for t in op.tensors if t.name in named}
    fill_in(ops, found)
    lacking = (t for op in ops for t in op.outputs if t.dtype == "float32" and t not in found)
    unmeasured = {t.name for _, op in other.all_ops() for t in op.outputs if t not in ranges}
    return found if all(tensor.name in unmeasured for tensor in lacking) else None


def calibrate(
    calibration: Calibration, model: Model, survey: Survey | None, max_error: float, clock: Clock
) -> Precision:
    """A `survey` has the same samples, and then the model runs only once for both."""
    ranges, spans = dict[Tensor, "Range"](), None
    graph = model.subgraphs[subgraph := calibration.entry.subgraph]
    with clock.stoppable():
        clock.check()
        if survey is not None:
            stored = {
                (t.name, t.index): found for t, found in survey.input_ranges(subgraph).items()
            }
            ranges = {t: stored[key] for t in graph.tensors if (key := (t.name, t.index)) in stored}
        if not ranges:
            clock.report("Calibrating")
            ranges = calibration.ranges(model, clock)
        spans = {(subgraph, t.index): span for t, span in _usable(model, ranges).items()}
    return Precision(calibration, spans, max_error, clock, model is not calibration.model)


def _usable(model: Model, ranges: Mapping[Tensor, Range]) -> dict[Tensor, Span]:
    """Integers hold no infinity, but to a maximum their least value is as good."""
    ops = [op for _, op in model.all_ops()]
    padded = {op.outputs[0] for op in ops if op.type == "PADV2"}
    padded.difference_update(t for op in ops if op.type != "MAX_POOL_2D" for t in op.operands)
    return {t: (r.low, r.high) for t, r in ranges.items() if not r.infinities or t in padded}


def _carried_over(form: Form, stored: Dataflow, seen: _Places) -> dict[Tensor, Span]:
    """For a form whose tensors hold what the input's do."""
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

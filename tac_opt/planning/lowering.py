"""Turns each placed op into the ops that really run, with the conversions that it was charged."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from tac_opt.forms.versions import needed_version
from tac_opt.forms.widen import float_twin, saturate, stays_in_range, widen
from tac_opt.formulation.boundaries import STORED, WIDENED, Convert, Site, other_forms, route
from tac_opt.formulation.case import Case
from tac_opt.formulation.rewriting import best_rewritten
from tac_opt.graph.weights import with_weight_ops
from tac_opt.model import Array, Model, Op, Tensor


@dataclass(slots=True)
class Lowered:
    ops: list[Op]
    # Conversions that the CPU does for a device that cannot hold floats.
    host_before: list[Op] = field(default_factory=list)
    host_after: list[Op] = field(default_factory=list)


class Lowering:
    """Ops must be lowered in execution order: the first reader gets a shared conversion."""

    def __init__(self, case: Case, sites: Array) -> None:
        self.origins: dict[Tensor, Tensor] = {}  # by added form of an activation
        self._case = case
        self._sites = [case.options.sites[site] for site in sites.tolist()]
        self._producers: dict[Tensor, Site] = {}
        self._readers: dict[Tensor, list[Site]] = {}
        self._twins: dict[Hashable, Tensor] = {}
        if any(site.form != STORED for site in self._sites):
            flow = case.flow
            everywhere = [*self._sites, Site(case.problem.outside_site)]
            producers = (everywhere[op] for op in flow.producers.tolist())
            self._producers = dict(zip(flow.activations, producers, strict=True))
            for tensor, reader in flow.reads.tolist():
                self._readers.setdefault(flow.activations[tensor], []).append(everywhere[reader])

    def lower(self, number: int) -> Lowered:
        case, site = self._case, self._sites[number]
        op, lowered = case.flow.ops[number], Lowered([])
        body = [op] if site.form == STORED else self._retype(op, site, lowered)
        if case.options.menus[number].offers[site].rewrites:
            device, rewrites = case.devices[site.device], case.freedoms.rewrites[site.device]
            form = best_rewritten(body[0], device, rewrites)
            assert form is not None
            body[:1] = form.ops
        lowered.ops += body
        return lowered

    def _retype(self, op: Op, site: Site, lowered: Lowered) -> list[Op]:
        twins = {t: self._read(t, site, lowered) for t in op.operands if t in self._producers}
        converted = [t for t in op.outputs if t.is_quantized or site.form != WIDENED]
        twins |= {tensor: self._twin(tensor, site) for tensor in converted}
        if site.form == WIDENED:
            body = [widen(op, lambda tensor: twins.get(tensor) or self._constant_twin(tensor))]
        else:
            assert self._case.freedoms.narrower is not None
            body = self._case.freedoms.narrower.narrow(op, site.form, twins.__getitem__)
        for tensor in converted:
            self._write(op, tensor, site, body, lowered)
        return body

    def _conversions(self, tensor: Tensor, producer: Site, reader: Site) -> list[Convert]:
        steps = route(other_forms(tensor), producer, reader, self._case.floatless_devices)
        return [step for step in steps if isinstance(step, Convert)]

    def _read(self, tensor: Tensor, site: Site, lowered: Lowered) -> Tensor:
        if site.form not in other_forms(tensor):
            return tensor
        holder = producer = self._producers[tensor]
        for step in self._conversions(tensor, producer, site)[-1:]:
            holder = Site(step.device, step.form)
            if (tensor, holder) not in self._twins:
                source = tensor if step.source_form == STORED else self._twin(tensor, producer)
                ops = lowered.ops if step.device == site.device else lowered.host_before
                ops.append(conversion(source, self._twin(tensor, holder)))
        self.origins[self._twin(tensor, holder)] = tensor
        return self._twin(tensor, holder)

    def _write(self, op: Op, tensor: Tensor, site: Site, body: list[Op], lowered: Lowered) -> None:
        twin, readers = self._twin(tensor, site), self._readers.get(tensor, [])
        if site.form not in other_forms(tensor):
            body.append(conversion(twin, tensor))  # a 16-bit result of an 8-bit op
            return
        if site.form != WIDENED:
            self.origins[twin] = tensor
        elif site in readers and not stays_in_range(op, tensor):
            body[:1] = saturate(body[0], tensor, twin)
        steps = (step for reader in readers for step in self._conversions(tensor, site, reader))
        if back := next((step for step in steps if step.form == STORED), None):
            ops = body if back.device == site.device else lowered.host_after
            ops.append(conversion(twin, tensor))

    def _twin(self, tensor: Tensor, site: Site) -> Tensor:
        if (tensor, site) not in self._twins:
            narrower = self._case.freedoms.narrower
            if narrower is None or site.form == WIDENED:
                self._twins[tensor, site] = float_twin(tensor)
            else:
                self._twins[tensor, site] = narrower.twin(tensor, site.form)
        return self._twins[tensor, site]

    def _constant_twin(self, tensor: Tensor) -> Tensor:
        """Weights that several ops or subgraphs share stay shared."""
        assert tensor.quantization is not None
        scales, zero_points = tensor.quantization.scales, tensor.quantization.zero_points
        key = (tensor.data, tensor.dtype, tensor.shape, scales.tobytes(), zero_points.tobytes())
        twin = float_twin(tensor)
        twin.data = self._twins.setdefault(key, twin).data
        return twin


def conversion(source: Tensor, target: Tensor) -> Op:
    op = Op("DEQUANTIZE" if target.dtype == "float32" else "QUANTIZE", (source,), (target,))
    op.version = needed_version(op)
    return op


def lowered_model(case: Case, sites: Array) -> Model:
    """A model that computes what a placement does, in file order, without raising it."""
    lowering, graphs = Lowering(case, sites), []
    for graph, numbers in zip(case.model.subgraphs, case.flow.subgraphs, strict=True):
        lowered = map(lowering.lower, numbers)
        ops = [op for each in lowered for op in (*each.host_before, *each.ops, *each.host_after)]
        graphs.append(replace(graph, ops=with_weight_ops(ops, also=graph.outputs), tensors=[]))
    return replace(case.model, subgraphs=graphs, archive=None)

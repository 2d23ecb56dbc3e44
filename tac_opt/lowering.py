"""Turns each placed op into the ops that really run, with the conversions that it was charged."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tac_opt.boundaries import STORED, Convert, Site, other_forms, route
from tac_opt.case import Case
from tac_opt.forms.versions import needed_version
from tac_opt.forms.widen import float_twin, saturate, stays_in_range, widen
from tac_opt.model import Array, Op, Tensor


@dataclass(slots=True)
class Lowered:
    ops: list[Op]
    # Conversions that the CPU does for a device that cannot hold floats.
    host_before: list[Op] = field(default_factory=list)
    host_after: list[Op] = field(default_factory=list)


class Lowering:
    """Ops must be lowered in execution order: the first reader gets a shared conversion."""

    def __init__(self, case: Case, sites: Array) -> None:
        self._case = case
        self._sites = [case.options.sites[site] for site in sites.tolist()]
        self._producers: dict[Tensor, Site] = {}
        self._readers: dict[Tensor, list[Site]] = {}
        self.origins: dict[Tensor, Tensor] = {}  # by added form of an activation
        self._twins: dict[Hashable, Tensor] = {}
        if any(site.form != STORED for site in self._sites):
            flow = case.flow
            everywhere = [*self._sites, Site(case.problem.outside_site)]
            producers = (everywhere[op] for op in flow.producers.tolist())
            self._producers = dict(zip(flow.activations, producers, strict=True))
            for tensor, reader in flow.reads.tolist():
                self._readers.setdefault(flow.activations[tensor], []).append(everywhere[reader])

    def lower(self, number: int) -> Lowered:
        op, site = self._case.flow.ops[number], self._sites[number]
        if site.form == STORED:
            return Lowered([op])
        lowered = Lowered([])
        twins = {t: self._read(t, site, lowered) for t in op.operands if t in self._producers}
        twins |= {tensor: self._twin(tensor, site) for tensor in op.outputs if tensor.is_quantized}
        body = [widen(op, lambda tensor: twins.get(tensor) or self._constant_twin(tensor))]
        for tensor in op.outputs:
            if tensor.is_quantized:
                self._write(op, tensor, site, body)
        lowered.ops += body
        return lowered

    def _read(self, tensor: Tensor, site: Site, lowered: Lowered) -> Tensor:
        if site.form not in other_forms(tensor):
            return tensor
        steps = route(other_forms(tensor), self._producers[tensor], site)
        if steps and (tensor, site) not in self._twins:
            lowered.ops.append(conversion(tensor, self._twin(tensor, site)))
        self.origins[self._twin(tensor, site)] = tensor
        return self._twin(tensor, site)

    def _write(self, op: Op, tensor: Tensor, site: Site, body: list[Op]) -> None:
        forms, twin = other_forms(tensor), self._twin(tensor, site)
        readers = self._readers.get(tensor, [])
        if site.form in forms and site in readers and not stays_in_range(op, tensor):
            body[:1] = saturate(body[0], tensor, twin)
        back = Convert(site.device, site.form, STORED)
        if site.form not in forms or any(back in route(forms, site, r) for r in readers):
            body.append(conversion(twin, tensor))

    def _twin(self, tensor: Tensor, site: Site) -> Tensor:
        if (tensor, site) not in self._twins:
            self._twins[tensor, site] = float_twin(tensor)
        return self._twins[tensor, site]

    def _constant_twin(self, tensor: Tensor) -> Tensor:
        """Weights that several ops or subgraphs share stay shared."""
        assert tensor.quantization is not None
        quantization = tensor.quantization
        key = (
            tensor.data,
            tensor.dtype,
            tensor.shape,
            quantization.scales.tobytes(),
            quantization.zero_points.tobytes(),
        )
        twin = float_twin(tensor)
        twin.data = self._twins.setdefault(key, twin).data
        return twin


def conversion(source: Tensor, target: Tensor) -> Op:
    op = Op("DEQUANTIZE" if target.dtype == "float32" else "QUANTIZE", (source,), (target,))
    op.version = needed_version(op)
    return op

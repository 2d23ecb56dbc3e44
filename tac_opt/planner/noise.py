"""Predicts a placement's squared error, as a sum over what it rounds."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tac_opt.base import Array, Clock
from tac_opt.base.disjoint_sets import DisjointSets
from tac_opt.formulation.instance import Instance
from tac_opt.graph.op_types import MOVING
from tac_opt.model import Op, Quantization, Tensor
from tac_opt.placement import Boundaries, Budget, Problem
from tac_opt.placement.terms import Charge
from tac_opt.runtime.sensitivity import TABLE, WEIGHTS, Rounding, Source
from tac_opt.tflite.writer import number_tensors
from tac_opt.transforms.precision.narrow import NARROW_DTYPES
from tac_opt.transforms.precision.widen import WEIGHTED_OPS

BUDGET_NAME = "the error budget"
Uses = list[tuple[int, int]]  # of (op, site)
_UNITS = 100_000  # whole units in a bound on the noise
_RUINOUS = 1e6  # as a squared error, where there is no telling
_SLIGHT = 1e-12  # so that no lossy candidate is free


def lossy_candidates(instance: Instance) -> Array:
    """[op, site]"""
    lossy = np.zeros(instance.problem.usable.shape, bool)
    for op, site in np.argwhere(instance.problem.usable).tolist():
        lossy[op, site] = instance.candidates.at(op, site).is_lossy
    return lossy


def without(problem: Problem, candidates: Array) -> Problem:
    """The problem, with a budget that rules those out."""
    uses = [(op, site) for op, site in np.argwhere(candidates).tolist()]
    return problem.adding(Budget(BUDGET_NAME, None, 0, [(1, uses)])) if uses else problem


@dataclass(frozen=True)
class Noise:
    """Independent noises add in power. A tensor is rounded once to each dtype, by the op that
    makes it or by a conversion. An op that only moves integers adds nothing."""

    by_op: Array  # [op, site]
    by_conversion: Array  # [activation, narrow dtype]
    in_dtype: Array  # [narrow dtype, site]
    items: list[tuple[float, Uses]]  # the same sum: each counts once if any of its uses is taken

    def of(self, sites: Array) -> float:
        taken = set(enumerate(sites.tolist()))
        return sum(size for size, uses in self.items if not taken.isdisjoint(uses))

    def bounded(self, problem: Problem, most: float) -> Problem:
        sizes = ((round(min(size / most, 2) * _UNITS), uses) for size, uses in self.items)
        return problem.adding(Budget(BUDGET_NAME, None, _UNITS, [i for i in sizes if i[0]]))

    def priced(self, problem: Problem, price: float, dearest: float) -> Problem:
        """With noise as a cost, which unlike a bound leaves the problem easy. No item costs more
        than `dearest`."""
        unit = 10.0 ** (math.floor(math.log10(dearest)) - 5)

        def costs(noise: Array) -> Array:
            return np.round(np.minimum(noise * price, dearest), -round(math.log10(unit)))

        old = Boundaries.of(problem)
        added = costs(self.by_conversion)[:, :, None] * ~self.in_dtype
        masks = (sum(1 << site for site in np.flatnonzero(row).tolist()) for row in self.in_dtype)
        used = [(column, Charge(True, mask)) for column, mask in enumerate(masks) if mask]
        added = added[:, [column for column, _ in used]]
        new = replace(
            old,
            prices=np.concatenate([old.prices[old.price_rows], added], axis=1),
            price_rows=np.arange(len(added)),
            charges=(*old.charges, *(charge for _, charge in used)),
            payers=np.concatenate([old.payers[old.price_rows], np.zeros_like(added, np.int16)], 1),
        )
        ops = np.round(problem.op_costs.prices + costs(self.by_op), 9)
        return problem.repriced({problem.op_costs: ops}).without(Boundaries).adding(new)


def predict_noise(instance: Instance, unexplained: float, clock: Clock) -> Noise:
    """A lossy candidate that is not narrowed, such as a rewrite, gets the noise `unexplained`."""
    flow, sites, lossy = instance.flow, instance.candidates.sites, lossy_candidates(instance)
    in_dtype = np.array([[site.dtype == dtype for site in sites] for dtype in NARROW_DTYPES])
    measured = _measured(instance, clock) if lossy[:, in_dtype.any(axis=0)].any() else {}

    def noise(tensor: Tensor, source: str) -> float:
        return min(measured.get((tensor, source), 0.0), _RUINOUS)

    by_op = lossy * _SLIGHT
    for op, site in np.argwhere(lossy).tolist():
        stored, (_, dtype, _) = flow.ops[op], sites[site]
        recipe = instance.candidates.at(op, site).recipe
        if dtype not in NARROW_DTYPES or (recipe and recipe.changes_numbers):
            by_op[op, site] += unexplained
        if dtype in NARROW_DTYPES:
            by_op[op, site] += noise(stored.outputs[0], WEIGHTS)
            by_op[op, site] += noise(stored.outputs[0], TABLE) * (dtype == "int16")
            by_op[op, site] += sum(noise(t, dtype) for t in stored.operands if t.is_constant)
    items = [(by_op[op, site], [(op, site)]) for op, site in np.argwhere(lossy).tolist()]

    moved = DisjointSets[Tensor]()
    for stored in (op for op in flow.ops if _only_moves(op)):
        moved.join(stored.outputs[0], stored.operands[0])
    for dtype, row in zip(NARROW_DTYPES, in_dtype, strict=True):
        sizes, uses = dict[Tensor, float](), dict[Tensor, Uses]()
        for op, site in np.argwhere(lossy & row).tolist():
            stored = flow.ops[op]
            if not _only_moves(stored):
                by_op[op, site] += sum(noise(tensor, dtype) for tensor in stored.outputs)
            for tensor in (tensor for tensor in stored.tensors if not tensor.is_constant):
                root = moved.root(tensor)
                sizes[root] = max(sizes.get(root, 0), noise(tensor, dtype))
                uses.setdefault(root, []).append((op, site))
        items += [(size, [*dict.fromkeys(uses[root])]) for root, size in sizes.items() if size]
    converted = [[noise(t, dtype) for dtype in NARROW_DTYPES] for t in flow.activations]
    return Noise(by_op, np.reshape(converted, (-1, len(NARROW_DTYPES))), in_dtype, items)


def _only_moves(op: Op) -> bool:
    floats = [t for t in op.operands if t.dtype == "float32" and not t.is_constant]
    return op.type in MOVING and len(op.outputs) == 1 and floats == op.operands[:1]


def _measured(instance: Instance, clock: Clock) -> dict[tuple[Tensor, str], float]:
    precision, narrower, model = instance.request.precision, instance.narrower, instance.model
    assert precision and narrower  # noqa: PT018
    if (key := ("noise", model)) not in precision.known:
        clock.report("Measuring the tensors' sensitivities")
        graph = model.subgraphs[precision.calibration.entry.subgraph]
        numbers = number_tensors(graph)
        steps, weights = dict[int, dict[str, Quantization]](), dict[int, tuple[Array, Array]]()
        for op in graph.ops:
            for dtype in (dtype for dtype in NARROW_DTYPES if narrower.can_narrow(op, dtype)):
                floats = [t for t in op.tensors if t.dtype == "float32"]
                if op.type in WEIGHTED_OPS:
                    floats = [t for t in floats if not t.is_constant]
                    weights.setdefault(numbers[op.outputs[0]], narrower.weights_of(op, dtype))
                for tensor in floats:
                    quantization = narrower.as_integer(tensor, dtype).quantization
                    assert quantization is not None
                    steps.setdefault(numbers[tensor], {})[dtype] = quantization
        found: dict[Source, float] = precision.calibration.noise(
            model, Rounding(steps, weights), clock
        )
        tensors = {number: tensor for tensor, number in numbers.items()}
        precision.known[key] = {(tensors[n], source): size for (n, source), size in found.items()}
    return dict(precision.known[key])

"""Marks the baselines whose stock precision is not shown to be safe, and adds a fair one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

from tac_opt.formulation.float16 import float16_refusals
from tac_opt.formulation.instance import Instance, formulate_as_stored
from tac_opt.formulation.request import Request
from tac_opt.placement.scoring import Violation
from tac_opt.planner.lowering.footprints import with_footprints
from tac_opt.planner.prediction import Prediction, StockRuntime
from tac_opt.transforms.cleanup import Form

SAFE_FLOAT16 = "the need for float16 to be shown safe"
IN_FLOAT32 = ":f32"  # ends the name of a stock runtime's baseline that asks for that


class Float16Doubts:
    """`stock` is the input at the stock precision, and `request` that of the plan."""

    def __init__(self, stock: Instance, request: Request) -> None:
        self._stock, self._request = stock, request
        self._unsafe, self._wrong = cache(self._find_unsafe), cache(self._find_wrong)

    def marked(self, baseline: Prediction) -> Prediction:
        """The same object, if there is no doubt."""
        if (float16 := self._request.float16) is None:
            return baseline
        stock, placed = self._stock, baseline.score
        homes = baseline.devices or stock.problem.site_devices[placed.sites].tolist()
        unsafe = [
            (number, home)
            for number, (op, home) in enumerate(zip(stock.flow.ops, homes, strict=True))
            if home in float16.devices("float16") and number in self._unsafe(home)
            if any(tensor.dtype == "float32" for tensor in op.tensors)
        ]
        if wrong := [stock.flow.ops[op].kind for op, home in unsafe if op in self._wrong(home)]:
            return baseline._replace(wrong=[*dict.fromkeys([*baseline.wrong, *wrong])])
        if not (unsafe or (self._lacks_evidence and float16.switchable.intersection(homes))):
            return baseline
        violations = [*placed.violations, Violation(SAFE_FLOAT16)]
        return baseline._replace(score=replace(placed, violations=violations))

    def in_float32(self) -> Iterator[tuple[str, Prediction]]:
        """What an app can do without this tool: give the input to the GPU, and ask for float32."""
        request = replace(self._stock.request, gpu_precision="float32")
        assert request.float16 is not None
        for number in sorted(request.float16.switchable - request.failures.keys()):
            runtime = StockRuntime(with_footprints(formulate_as_stored(request)))
            yield f"delegate:{request.devices[number].name}{IN_FLOAT32}", runtime.predict([number])

    @cached_property
    def _lacks_evidence(self) -> bool:
        float16 = self._request.float16
        assert float16 is not None
        if self._request.gpu_precision == "float16":
            return False
        return bool(float16.asked or float16.failure) or not float16.survey.has_evidence

    def _find_unsafe(self, device: int) -> set[int]:
        """The ops that the plan would not give to that device in float16, as they are stored."""
        request, stock = self._request, self._stock
        assert request.float16 is not None
        is_judged = request.forms.survey and device in request.halving
        if not (is_judged or (request.float16.survey.samples and not request.float16.asked)):
            return set()
        verdict, form = request.float16_verdict(device), Form(stock.flow, stock.op_map)
        return self._with_composites({*float16_refusals(request.float16, verdict, form)})

    def _find_wrong(self, device: int) -> set[int]:
        """Of those, the ones to blame if the samples show that the input goes wrong."""
        assert self._request.float16 is not None
        verdict = self._request.float16_verdict(device)
        if not (verdict.fails or self._request.float16.survey.fails_as_stored):
            return set()
        certain = [found for found in verdict.found if found.risk.is_certain] or verdict.found
        makers = {op for found in certain for op in found.ops[:1]}
        return self._with_composites(makers) or self._unsafe(device)

    def _with_composites(self, ops: set[int]) -> set[int]:
        """A stock runtime may take a composite whole."""
        flow = self._stock.flow
        holding = {
            index for index, members in enumerate(flow.subgraphs) if ops.intersection(members)
        }
        callers = (n for n, op in enumerate(flow.ops) if holding.intersection(op.called_subgraphs))
        return ops.union(callers)

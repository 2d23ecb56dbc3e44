"""What to do about a culprit: another form of one of its ops, or else the CPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tac_opt.checking.culprits import Culprit
from tac_opt.formulation.instance import Instance
from tac_opt.formulation.rewriting import best_recipe
from tac_opt.graph.op_signature import form_key
from tac_opt.hardwares.hardware import Hardware, estimate
from tac_opt.model import Op
from tac_opt.schemas.costs import UNSCALED
from tac_opt.transforms.passes.norms import RESCALE_NORM, norm_chains
from tac_opt.transforms.rewrite import Rewrite

ON_CPU = "CPU"
_MOST_FORMS = 4  # for each op
_MOST_OPS = 8  # more at once are errors that add up, which no other form of one op will mend


class Remedy(NamedTuple):
    """What mends a culprit, as forms that the solver must avoid."""

    name: str  # rewrites joined by +, or ON_CPU
    banned: dict[int, set[str | None]]  # by position in the culprit, the forms that it may not take

    def applied_to(self, culprit: Culprit, device: Hardware) -> "Remedy":
        """Ops of like form may still differ in the subgraph that they call."""
        banned = {n: forms | {_form(culprit.ops[n], device)} for n, forms in self.banned.items()}
        return Remedy(self.name, banned)


def unscaled_norm_ops(instance: Instance) -> set[int]:
    """The ops that `rescaling` can help."""
    numbers, op_map = {op: n for n, op in enumerate(instance.flow.ops)}, instance.op_map
    chains = (chain for g in instance.model.subgraphs for chain in norm_chains(g.ops, g.outputs))
    ops = (numbers[op] for chain in chains for op in chain if op in numbers)
    return {op for op in ops if RESCALE_NORM not in op_map.changes.get(op_map.origins[op], ())}


def rescaling(culprit: Culprit) -> Remedy:
    """For a norm that overflows float16."""
    return Remedy(RESCALE_NORM, {position: {UNSCALED} for position in range(len(culprit.ops))})


def find_remedy(culprit: Culprit, device: Hardware, rewrites: Sequence[Rewrite]) -> Remedy:
    """Tries forms in the order in which the solver would choose them, on the culprit alone."""
    ops = culprit.ops
    if len(ops) > _MOST_OPS or culprit.finding.loses_infinity:
        return Remedy(ON_CPU, {position: {None} for position in range(len(ops))})
    banned: dict[int, set[str | None]] = {}
    for position, op in enumerate(ops):
        tried = banned[position] = {_form(op, device)}

        def price(part: Op, tried: set[str | None] = tried) -> float:
            computed = device.as_computed(part)
            is_out = form_key(computed) in tried or device.refusal(computed)
            return math.inf if is_out else estimate(computed, device)

        for _ in range(_MOST_FORMS):
            exact = best_recipe(op, price, [each for each in rewrites if not each.retypes])
            if (recipe := exact or best_recipe(op, price, rewrites)) is None:
                break
            parts = recipe.apply(op)
            if culprit.test.passes([*ops[:position], *parts, *ops[position + 1 :]]):
                return Remedy("+".join(recipe.names), {position: tried})
            alone = [part for part in parts if not culprit.test.passes([part])]
            working = [part for part in parts if part.type != "RESHAPE"]
            tried.update(_form(part, device) for part in alone or working or parts)
    return Remedy(ON_CPU, banned)


def _form(op: Op, device: Hardware) -> str:
    return form_key(device.as_computed(op))

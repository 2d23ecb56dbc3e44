"""Why each op is where it is."""

from tac_opt.case import Case
from tac_opt.constraints.rules import rules_by_op
from tac_opt.options import Menu
from tac_opt.problem import CPU, Score


def op_reasons(case: Case, placed: Score) -> list[str]:
    holding = rules_by_op([rule for rule in case.rules if len(rule.devices) < len(case.devices)])
    devices = case.problem.site_devices[placed.sites].tolist()
    known: dict[tuple[int, int], str] = {}
    reasons = []
    for op, (menu, device) in enumerate(zip(case.options.menus, devices, strict=True)):
        if op in holding:
            reasons.append("; ".join(f"held {r.effect} by {r.label}" for r in holding[op]))
            continue
        if (id(menu), device) not in known:
            known[id(menu), device] = _unheld_reason(case, menu, device)
        reasons.append(known[id(menu), device])
    return reasons


def _unheld_reason(case: Case, menu: Menu, device: int) -> str:
    least = {
        site.device: offer.cost
        for site, offer in sorted(menu.offers.items(), key=lambda item: -item[1].cost)
    }
    clauses = [
        f"the {case.devices[other].name} is faster, but not by enough to pay for getting there"
        for other, cost in sorted(least.items())
        if cost < least[device]
    ] or ["fastest here"]
    if device == CPU:
        clauses += [
            f"the {case.devices[d].name} refuses it: {r.reason}" for d, r in menu.refusals.items()
        ]
    return "; ".join(clauses)

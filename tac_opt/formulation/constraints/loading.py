"""From the user's filter file and pins to rules, and to what reports say of them."""

from tac_opt.base import Clock, plural
from tac_opt.formulation.constraints.pins import pin_rules
from tac_opt.formulation.constraints.rules import Effort, Rule, settle
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.hardware import Hardware
from tac_opt.placement import CPU
from tac_opt.schemas.plan import Selection
from tac_opt.schemas.settings import Settings


def read_rules(
    flow: Dataflow, devices: list[Hardware], settings: Settings, clock: Clock | None = None
) -> list[Rule]:
    """The filters in the file's order, and then the pins.

    Raises TimeLimitError if the clock expires while a great many are matched.
    """
    rules, effort = [], Effort(clock)
    if (path := settings.get("filters")) is not None:
        # Protobuf is slow to import, and most runs have no filters.
        from tac_opt.formulation.constraints.filter_file import filter_rules, read_filter_file

        file = read_filter_file(path, settings.get("descriptor_set"))
        rules = filter_rules(file, flow, devices, effort)
    return settle(rules + pin_rules(settings.get("pins", ()), flow, devices, effort), effort)


def rule_warnings(rules: list[Rule], flow: Dataflow) -> list[str]:
    """A sentence for each rule that may not do what its author meant."""
    warnings = []
    for rule in rules:
        if rule.warning:
            warnings.append(rule.warning)
        if not rule.selected:
            warnings.append(f"{rule.label} selects nothing; `tac-opt ops` lists what there is")
        if rule.joined:
            warnings.append(
                f"{rule.label} matched inside a joined name (a;b) for "
                f"{plural(len(rule.joined), 'op')}, such as {flow.describe(rule.joined[0])}"
            )
        if rule.overruled and CPU not in rule.devices:
            warnings.append(
                f"{rule.label} asks for an accelerator, but a CPU filter wins for "
                f"{plural(len(rule.overruled), 'op')}, such as {flow.describe(rule.overruled[0])}"
            )
    return warnings


def selections(rules: list[Rule], flow: Dataflow) -> list[Selection]:
    """The rules as plans and reports show them."""
    at = flow.places() if rules else []
    return [
        Selection(r.label, r.effect, [at[op] for op in r.selected], len(r.overruled)) for r in rules
    ]

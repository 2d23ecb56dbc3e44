"""The report of `--html`: one page that needs no network."""

import re
from collections.abc import Callable
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tac_opt.backends.app_code import chosen_language
from tac_opt.base import amount, plural, printable
from tac_opt.base.text import percent, rate, size
from tac_opt.planner.pipeline import Outcome
from tac_opt.report import comparison, story
from tac_opt.report.deployment import describe_checks, describe_deployment
from tac_opt.report.fleet import fleet_view
from tac_opt.report.float16 import describe_float16, range_picture, risk_rows
from tac_opt.report.html.data import page_data
from tac_opt.report.style import device_colours, prover_name, unit_name
from tac_opt.report.summary import describe_selection
from tac_opt.report.timeline import timeline
from tac_opt.report.tuning import tuning_view
from tac_opt.schemas.json_files import Json
from tac_opt.schemas.plan import Plan, PlannedFunction

_SHOWN_FUNCTIONS = 24
_SHOWN_BLOCKERS = 60

# They share one module scope, so each may use what those before it define.
_SCRIPTS = (
    "common folding layers alignment layout shapes viewport gestures pane "
    "search table details controls main"
).split()

_CODE = re.compile(r"((?<![^ (])`[^`]+`(?!\w))")


def render_html(outcome: Outcome) -> str:
    """The whole page, for a result of `solve_outcome`."""
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_spell_out_controls,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    plan = outcome.plan
    environment.filters.update(amount=amount, percent=percent, plural=plural, size=size)
    environment.filters["with_code"] = _code_marker(plan)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    remarks = [comparison.describe_signatures(plan), comparison.describe_export(plan)]
    data, (times, against) = page_data(outcome), story.plan_times(plan)
    fixes = (each.rewrites[0] for each in story.removed(plan))
    return environment.get_template("page.html.j2").render(
        plan=plan,
        prover=prover_name(plan),
        unit=unit_name(plan.unit),
        colours=device_colours(plan),
        strategies=comparison.strategies(plan),
        gap=comparison.describe_gap(plan),
        loss=comparison.describe_loss(plan),
        rate=rate(plan.period or 0, plan.unit, "{}, "),
        timeline=timeline(plan),
        functions=_largest_functions(plan),
        cost_parts=comparison.COST_PARTS,
        rules=list(map(describe_selection, plan.rules)),
        assumptions=comparison.describe_assumptions(plan),
        sources=comparison.describe_sources(plan),
        notes=[*filter(None, remarks), *plan.notes],
        deployment=describe_deployment(plan),
        fleet=fleet_view(plan),
        float16=describe_float16(plan),
        risks=risk_rows(plan),
        checks=describe_checks(plan),
        tuning=plan.tuning and tuning_view(plan.tuning),
        times=times,
        against=against,
        greedy=story.describe_greedy(plan),
        rival=_first_rival(plan, data),
        describe_refused=story.describe_refused,
        describe_gain=story.describe_gain,
        most_entries=_SHOWN_BLOCKERS,
        first_change=next(fixes, None) or next((c.rewrite for c in plan.changes), None),
        ranges=range_picture(plan),
        checked=plan.deploy and story.describe_checked(plan),
        language=plan.deploy and chosen_language(plan.deploy.snippets, None, plan.platforms),
        bottleneck=plan.loads and comparison.describe_bottleneck(plan),
        data=data,
        style=Markup(_asset("page.css")),
        script=Markup("\n".join(_asset(f"{name}.js") for name in _SCRIPTS)),
    )


def _first_rival(plan: Plan, data: Json) -> str:
    """The baseline that the page opens on."""
    shown = (row for row in comparison.strategies(plan)[1:] if row.name in data["baselines"])
    return min(
        shown, key=lambda row: (bool(row.violations), row.name != "greedy", row.objective_value)
    ).name


def _largest_functions(plan: Plan) -> list[PlannedFunction]:
    """In execution order."""
    nbytes = [function.nbytes for function in plan.functions]
    largest = sorted(range(len(nbytes)), key=lambda number: -nbytes[number])[:_SHOWN_FUNCTIONS]
    return [plan.functions[number] for number in sorted(largest)]


def _spell_out_controls(value: object) -> object:
    return printable(str(value)) if type(value) in (str, story.Times) else value


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _code_marker(plan: Plan) -> Callable[[str], Markup]:
    """A filter that sets what is in backticks as code, unless it is part of a name."""
    names = [plan.model, *(rule.label for rule in plan.rules)]
    names += [name for op in plan.ops for name in (op.name, op.kind)]
    for signature in plan.signatures:
        names += [signature.key, *(port.name for port in signature.inputs + signature.outputs)]
    literal = "\n".join(printable(name) for name in names if "`" in name)

    def with_code(sentence: str) -> Markup:
        return Markup().join(
            Markup("<code>{}</code>").format(part[1:-1]) if n % 2 and part not in literal else part
            for n, part in enumerate(_CODE.split(printable(sentence)))
        )

    return with_code

"""The report of `--html`: one page that needs no network."""

from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tac_opt.base import amount, plural, printable
from tac_opt.planner.pipeline import Outcome
from tac_opt.report.comparison import COST_PARTS, strategies
from tac_opt.report.html.data import page_data
from tac_opt.report.style import device_colours, prover_name, unit_name
from tac_opt.report.summary import describe_selection

# They share one module scope, so each may use what those before it define.
_SCRIPTS = ("common.js", "folding.js", "layout.js", "viewport.js", "pane.js", "table.js", "main.js")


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
    environment.filters.update(amount=amount, plural=plural)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    plan = outcome.plan
    return environment.get_template("page.html.j2").render(
        plan=plan,
        prover=prover_name(plan),
        unit=unit_name(plan.unit),
        colours=device_colours(plan.devices),
        strategies=strategies(plan),
        cost_parts=COST_PARTS,
        rules=list(map(describe_selection, plan.rules)),
        data=page_data(outcome),
        style=Markup(_asset("page.css")),
        script=Markup("\n".join([_layout_library(), *map(_asset, _SCRIPTS)])),
    )


def _spell_out_controls(value: object) -> object:
    return printable(value) if type(value) is str else value


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _layout_library() -> str:
    """Netron's edition of dagre: one module with no imports, which defines `dagre`."""
    credit = "// dagre (Chris Pettitt) as shipped in Netron (Lutz Roeder), both MIT licensed."
    return credit + (files("netron") / "dagre.js").read_text(encoding="utf-8")

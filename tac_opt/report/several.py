"""The report of a call with several models: one table."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from tac_opt.backends.app_code import chosen_language
from tac_opt.base import plural, shorten
from tac_opt.report import story
from tac_opt.report.deployment import describe_ask
from tac_opt.report.story import Times
from tac_opt.report.style import plain, table
from tac_opt.schemas.plan import Plan
from tac_opt.several import Solved


def print_several(results: Sequence[Solved], language: str | None, console: Console) -> None:
    if not (plans := [result.plan for result in results if result.plan]):
        return
    rows = table("model", ">before", ">after", ">faster", ">greedy", "runs on", "checked on")
    for result in results:
        cells = _cells(result.plan) if result.plan else ["", "", "", "", "", "failed"]
        rows.add_row(
            *map(plain, [shorten(Path(result.model).name.removesuffix(".tflite"), 22), *cells])
        )
    unit, proved = story.plan_times(plans[0])[0].unit, sum(p.status == "optimal" for p in plans)
    others = " In brackets, the least gain of any phone." * any(plan.fleet for plan in plans)
    flawed = " A ! marks a greedy plan that is unsafe or breaks a constraint."
    flawed *= not all(plan.baselines["greedy"].feasible for plan in plans)
    console.print(rows)
    console.print(
        plain(
            f"Estimates for {plans[0].profile}, in {unit}, against the best baseline.{others}"
            f"{flawed} Proved optimal: {proved} of {plural(len(plans), 'plan')}."
        )
    )
    if not (deployed := [plan.deploy for plan in plans if plan.deploy]):
        return
    files = [*dict.fromkeys(each.file for each in deployed)]
    if len(files) > 1:
        console.print(plain(f"Deployed {len(files)} files in {Path(files[0]).parent}.", "bold"))
        console.print("Next: --verbose has each one's report, and its lines for the app.")
        return
    console.print(plain(f"Deployed {files[0]}.", "bold"))
    if shown := chosen_language(deployed[0].snippets, language, plans[0].platforms):
        why = "It has the GPU only where all its models do. " * (len(deployed) > 1)
        console.print(plain(f"{why}For the app, in {shown}:", "dim"))
        console.print(
            *map(plain, deployed[0].snippets[shown].split("\n")), sep="\n", soft_wrap=True
        )
    console.print(plain(f"Next: {deployed[0].next_step}", "bold"), soft_wrap=True)


def _cells(plan: Plan) -> list[str]:
    times, greedy = story.plan_times(plan)[0], plan.baselines["greedy"]
    ratios = [member.input_total / (member.total or 1) for member in plan.fleet if member.total]
    gain = times.factor + (f" ({story.factor(min(ratios))})" if ratios else "")
    its_cost = Times.of(None, greedy.objective_value, plan.unit).after + "!" * (not greedy.feasible)
    used = [name for name, count in plan.partitions.items() if count]
    checks = plan.deploy.checks if plan.deploy else []
    passed = ", ".join(dict.fromkeys(check.device for check in checks if check.passed))
    return [times.before, times.after, gain, its_cost, describe_ask(used, None, None), passed]

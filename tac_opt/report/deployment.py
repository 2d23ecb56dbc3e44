"""What the terminal and the page say of a deployed file."""

from collections import Counter

from rich.console import Console

from tac_opt.backends.registry import mark_kinds
from tac_opt.backends.runtimes import MICRO, RUNTIMES
from tac_opt.base import amount, plural
from tac_opt.base.text import percent, size
from tac_opt.planner.growth import least_factor
from tac_opt.report.fleet import print_fleet
from tac_opt.report.style import plain, unit_name
from tac_opt.schemas.plan import Deployment, Plan


def describe_deployment(plan: Plan) -> list[str]:
    """Sentences, the first of which is the headline."""
    if (deployed := plan.deploy) is None:
        return []
    asked = [deployed.accelerators, *(member.accelerators for member in plan.fleet)]
    lines = [
        f"Deployed {deployed.file} ({size(deployed.size)}). {_advice(plan, deployed)}",
        _runtimes(deployed),
        *[_marks(plan, deployed)] * any(len(kinds) > 1 for kinds in asked),
        _extra_cost(plan, deployed),
        _growth(plan, deployed),
        _runtime(deployed),
        describe_compilation(deployed),
        describe_npu_libraries(plan, deployed),
    ]
    return [line for line in lines if line]


def print_deployment(plan: Plan, console: Console) -> None:
    print_fleet(plan, console)
    if plan.deploy is None:
        return
    headline, *lines = describe_deployment(plan)
    console.print("", plain(headline, "bold"), plain(" ".join(lines)), sep="\n")
    for line in describe_checks(plan):
        console.print(plain(line))
    console.print(plain(f"Next: {plan.deploy.next_step}"), soft_wrap=True)
    for language, code in plan.deploy.snippets.items():
        console.print(plain(f"{language}:", "dim"))
        for line in code.split("\n"):
            console.print(plain(f"  {line}"), soft_wrap=True)  # to be copied whole


def describe_ask(accelerators: list[str], threads: int | None, precision: str | None) -> str:
    """In a few letters."""
    kinds = [kind for kind in accelerators if kind != "CPU"]
    named = [f"GPU {precision}" if kind == "GPU" and precision else kind for kind in kinds]
    return "+".join(named) or f"CPU×{threads}" * bool(threads) or "CPU"


def describe_checks(plan: Plan) -> list[str]:
    """A line for each repair and each check. Tuning has a report of its own."""
    if (deployed := plan.deploy) is None or plan.tuning is not None:
        return []
    lines = [f"Repaired: {repair}" for repair in deployed.repairs]
    for check in deployed.checks:
        where = f"{check.device}, {RUNTIMES[check.runtime].title}"
        error = "" if check.error is None else f"largest error {check.error:.2g}"
        error = check.agreement.describe() if check.agreement else error
        facts = "; ".join(filter(None, [check.detail.rstrip("."), error]))
        lines.append(f"{'Checked' if check.passed else 'Not checked'} ({where}): {facts}.")
    return lines if deployed.checks else [*lines, "Not checked, as --no-check asks."]


def _advice(plan: Plan, deployed: Deployment) -> str:
    precision = ", with the GPU in float32" * (deployed.gpu_precision == "float32")
    if plan.fleet:
        return f"On each phone, ask for what its row says{precision}."
    if len(deployed.accelerators) == 1:
        return "CPU only: ask for no accelerator."
    return f"Ask for {' + '.join(deployed.accelerators)}{precision}."


def _growth(plan: Plan, deployed: Deployment) -> str | None:
    if (growth := deployed.growth) is None:
        return None
    limit = f"Its size is limited to {size(growth.most)} (the input: {size(growth.input_size)})."
    if growth.unlimited_size is None or growth.unlimited_saving is None:
        return limit
    factor = least_factor(growth.unlimited_size, growth.input_size)
    return (
        f"{limit} A file of {size(growth.unlimited_size)} would save "
        f"{percent(growth.unlimited_saving)} of the {'mean' if plan.fleet else 'total'}; "
        f"--max-growth {factor:g} allows it."
    )


def _runtimes(deployed: Deployment) -> str | None:
    titles = " and ".join(RUNTIMES[name].title for name in deployed.runtimes)
    return f"It is made for {titles}; --runtime names another." if titles else None


def describe_npu_libraries(plan: Plan, deployed: Deployment) -> str | None:
    if any("NPU" in member.accelerators for member in plan.fleet) and not deployed.compilation:
        return (
            "An NPU's libraries, such as Qualcomm's QNN with LiteRT's plug-in for it, are "
            "optional: only the rows that ask for the NPU need them to reach their times."
        )
    if "NPU" not in deployed.accelerators or MICRO.name in deployed.runtimes:
        return None
    without = "does not load" if deployed.compilation else "runs on the CPU"
    return (
        "The app must ship the NPU's libraries, such as Qualcomm's QNN with LiteRT's plug-in for "
        f"it: without them, the file {without}."
    )


def _marks(plan: Plan, deployed: Deployment) -> str:
    if not deployed.marks:
        return "It needs no marks."
    counts = Counter(mark.kind for mark in deployed.marks)
    kinds = ", ".join(plural(count, mark_kinds()[kind].title) for kind, count in counts.items())
    price = sum(mark.cost for mark in deployed.marks)
    priced = f", estimated at {amount(price)} {unit_name(plan.unit)} of the total" * bool(price)
    return f"Marks: {kinds}{priced}."


def _extra_cost(plan: Plan, deployed: Deployment) -> str | None:
    if (extra := deployed.cost_of_one_file) is None:
        stopped = "The search stopped before it could compare one file with separate ones."
        return None if plan.fleet else stopped
    if not extra:
        return "One file costs no more than separate ones."
    total, separate = plan.cost.total, plan.cost.total - extra
    more = f"One file costs {amount(extra)} {unit_name(plan.unit)} more than separate ones"
    if separate <= 0:
        return f"{more}."
    if extra >= separate:
        return f"{more}, or {amount(total / separate)} times as much."
    return f"{more}, or {percent(extra / separate)}."


def _runtime(deployed: Deployment) -> str | None:
    if deployed.oldest_runtime is None or deployed.compilation:
        return None
    old = deployed.input_oldest_runtime
    change = "" if old is None else f" (the input: {old})"
    change = ", like the input" if old == deployed.oldest_runtime else change
    return f"Its op versions need TensorFlow Lite {deployed.oldest_runtime} or later{change}."


def describe_compilation(deployed: Deployment) -> str | None:
    if (compiled := deployed.compilation) is None:
        return None
    partitions = plural(compiled.partitions, "partition")
    text = f"Compiled to the plan's {partitions} by {compiled.compiler}"
    if compiled.sram_bytes is not None and compiled.flash_bytes is not None:
        text += f": {size(compiled.sram_bytes)} of SRAM and {size(compiled.flash_bytes)} of flash"
    return f"{text}. It now runs only on that chip."

"""What the terminal and the page say of a deployed file."""

from collections import Counter

from rich.console import Console

from tac_opt.backends.registry import mark_kinds
from tac_opt.backends.runtimes import MICRO, RUNTIMES
from tac_opt.base import amount, plural
from tac_opt.base.text import percent, size
from tac_opt.report.style import plain, unit_name
from tac_opt.schemas.plan import Deployment, Plan


def describe_deployment(plan: Plan) -> list[str]:
    """Sentences, the first of which is the headline."""
    if (deployed := plan.deploy) is None:
        return []
    *accelerators, _ = deployed.accelerators
    asked = " + ".join(deployed.accelerators)
    asked += ", with the GPU in float32" * (deployed.gpu_precision == "float32")
    advice = f"Ask for {asked}." if accelerators else "CPU only: ask for no accelerator."
    lines = [
        f"Deployed {deployed.file} ({size(deployed.size)}). {advice}",
        _runtimes(deployed),
        *[_marks(plan, deployed)] * bool(accelerators),
        _extra_cost(plan, deployed),
        _runtime(deployed),
        _compilation(deployed),
        _npu_libraries(deployed),
    ]
    return [line for line in lines if line]


def print_deployment(plan: Plan, console: Console) -> None:
    if plan.deploy is None:
        return
    headline, *lines = describe_deployment(plan)
    console.print("", plain(headline, "bold"), plain(" ".join(lines)), sep="\n")
    for line in describe_checks(plan):
        console.print(plain(line))
    for language, code in plan.deploy.snippets.items():
        console.print(plain(f"{language}:", "dim"))
        for line in code.split("\n"):
            console.print(plain(f"  {line}"), soft_wrap=True)  # to be copied whole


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


def _runtimes(deployed: Deployment) -> str | None:
    titles = " and ".join(RUNTIMES[name].title for name in deployed.runtimes)
    return f"It is made for {titles}; --runtime names another." if titles else None


def _npu_libraries(deployed: Deployment) -> str | None:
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


def _extra_cost(plan: Plan, deployed: Deployment) -> str:
    if (extra := deployed.cost_of_one_file) is None:
        return "The search stopped before it could compare one file with separate ones."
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


def _compilation(deployed: Deployment) -> str | None:
    if (compiled := deployed.compilation) is None:
        return None
    partitions = plural(compiled.partitions, "partition")
    text = f"Compiled to the plan's {partitions} by {compiled.compiler}"
    if compiled.sram_bytes is not None and compiled.flash_bytes is not None:
        text += f": {size(compiled.sram_bytes)} of SRAM and {size(compiled.flash_bytes)} of flash"
    return f"{text}. It now runs only on that chip."

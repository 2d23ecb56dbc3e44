"""The one thing that is most worth doing after a deploy."""

import shlex
from pathlib import Path

from tac_opt.base import PathLike
from tac_opt.base.files import split_at_file
from tac_opt.base.text import encodable, percent
from tac_opt.schemas.plan import Deployment, Plan

# A note with one of these offers a better file. The first ones gain most.
_OFFERS = (
    "Give each N:",
    ": pass --input-shape",
    "--max-slowdown",
    "Pass --threads",
    "needs --lossy-rewrites",
)
_WORTH_SAMPLES = 0.05  # of the total


def next_step(plan: Plan, model: PathLike) -> str:
    assert plan.deploy is not None
    verify = verify_command(model, deployed_member(plan.deploy, model))
    is_run = not plan.deploy.compilation  # nothing here runs a compiled file
    if is_run and not (plan.deploy.checks or plan.tuning):
        return f"Check it: {verify}"
    if offer := next((note for words in _OFFERS for note in plan.notes if words in note), None):
        return offer
    if plan.tuning is None and (gain := _worth_of_samples(plan)):
        return f"Pass real samples with --inputs FILE.npz, {gain}."
    if is_run and plan.tuning is None and "GPU" in plan.asked_for:
        return f"Try a phone: {verify} --on-devices --devices GPU --target adb"
    if plan.changes or plan.deploy.marks or plan.deploy.compilation:
        return "Ship it in place of the input."
    return "Use the lines for the app. The model itself needed no change."


def _worth_of_samples(plan: Plan) -> str | None:
    if (float16 := plan.float16) is None:
        return None
    if float16.devices and float16.evidence in (None, "generated inputs"):
        return f"to show that the {float16.devices[0]}'s float16 is safe"
    gain = 1 - (float16.total_in_float16 or plan.objective_value) / (plan.objective_value or 1)
    if float16.total_in_float16 and gain > _WORTH_SAMPLES:
        return f"which may allow float16 and gain {percent(gain)}"
    return None


def deployed_member(deployed: Deployment, model: PathLike) -> Path:
    """The path that leads to the new model, also inside a container."""
    is_bare = deployed.file.lower().endswith(".tflite")
    return Path(deployed.file, "" if is_bare else split_at_file(model)[1])


def verify_command(model: PathLike, result: PathLike) -> str:
    paths = (f"./{p}" if p.startswith("-") else p for p in map(encodable, (model, result)))
    return shlex.join(["tac-opt", "verify", *paths])

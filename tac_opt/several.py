"""Several models in one call: separate files, or every model of a container."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Unpack

from msgspec import structs

from tac_opt.api import solve_outcome
from tac_opt.backends.app_code import app_lines
from tac_opt.backends.runtimes import MEDIAPIPE
from tac_opt.base import InputError, PathLike, TacOptError, check_outputs, reporting
from tac_opt.base.files import atomic_file, check_writable, real_path, split_at_file
from tac_opt.base.text import encodable
from tac_opt.export.deployment import asks_of
from tac_opt.export.next_step import next_step
from tac_opt.planner.pipeline import Outcome
from tac_opt.schemas.fleet import Ask
from tac_opt.schemas.plan import Plan
from tac_opt.schemas.settings import Settings, input_files
from tac_opt.tflite.containers.opening import locate_model, member_names, repack

Seen = Callable[[str, Outcome], None]  # gets each model's name and outcome, as that is ready


@dataclass
class Solved:
    """What became of one model. It has a plan or an error."""

    model: str
    plan: Plan | None = None
    error: str | None = None
    exit_code: int = 0


class Task(NamedTuple):
    """One file of the call."""

    path: PathLike
    members: list[str]  # if it is a container that is written back with several models
    deploy: Path | None


def solve_all(models: PathLike | Sequence[PathLike], **settings: Unpack[Settings]) -> list[Solved]:
    """Like `solve`, for each model. With several, `deploy` is a folder.

    A container gets all its models replaced, or is not written. One file's error stops no other.
    """
    paths = [models] if isinstance(models, str | os.PathLike) else models
    return solve_tasks(list_tasks(paths, settings), settings, lambda *_: None)


def list_tasks(models: Sequence[PathLike], settings: Settings) -> list[Task]:
    """Refuses outputs that would replace an input or each other."""
    if (deploy := settings.get("deploy")) is None:
        return [Task(model, [], None) for model in models]
    files = [Path(deploy)]
    if len(models) != 1:
        if files[0].is_file() or files[0].suffix.lower() in (".tflite", ".task", ".litertlm"):
            raise InputError(f"--deploy: {deploy} names a file; several models need a folder")
        files = [Path(deploy, _file_name(model)) for model in models]
    tasks = [
        Task(model, _members(model, file), file) for model, file in zip(models, files, strict=True)
    ]
    check_outputs(files, [*models, *input_files(settings)])
    return tasks


def _file_name(model: PathLike) -> str:
    name = Path(model).name
    return f"{name.removesuffix('.tflite')}.tflite" if split_at_file(model)[1] else name


def _members(model: PathLike, file: Path) -> list[str]:
    if file.suffix.lower() == ".tflite":
        return []
    try:
        names = member_names(model)
    except InputError:
        return []  # solving it gives the same error, in its place
    return names * (len(names) > 1)


def solve_tasks(tasks: Sequence[Task], settings: Settings, seen: Seen) -> list[Solved]:
    results = []
    for task in tasks:
        try:
            results += [*(_container if task.members else _file)(task, settings, seen)]
        except TacOptError as error:
            results.append(
                Solved(encodable(task.path), None, " ".join(error.lines), error.exit_code)
            )
    return results


def _named(settings: Settings, name: str, deploy: Path | None) -> Settings:
    say = settings.get("progress")
    return settings | Settings(
        deploy=deploy, progress=say and (lambda step: say(f"{name}: {step}"))
    )


def _file(task: Task, settings: Settings, seen: Seen) -> Iterator[Solved]:
    name = encodable(Path(task.path).name)
    seen(name, outcome := solve_outcome(task.path, _named(settings, name, task.deploy)))
    yield Solved(encodable(task.path), outcome.plan)


def _container(task: Task, settings: Settings, seen: Seen) -> Iterator[Solved]:
    """Each model is planned in the input, whose neighbours and name decide its runtime."""
    file = task.deploy
    assert file is not None
    check_writable(file)
    outcomes, latest = dict[str, Outcome](), Path(task.path)
    with tempfile.TemporaryDirectory() as folder, reporting(file, "write"):
        for number, name in enumerate(task.members):
            own, joined = Path(folder, str(number), file.name), Path(folder, f"{number}.joined")
            try:
                outcomes[name] = solve_outcome(Path(task.path, name), _named(settings, name, own))
            except TacOptError as error:
                error.args = (f"{name}: {error}; {file} was not written",)
                raise
            is_last = name == task.members[-1]
            real_path(file).parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(file if is_last else joined) as output:
                repack(locate_model(latest / name), locate_model(own / name).data, output)
            latest = joined
    snippets = _shared_lines([*outcomes.values()], file)
    for name, outcome in outcomes.items():
        deployed = outcome.plan.deploy
        assert deployed is not None
        deployed.file, deployed.size, deployed.snippets = (
            encodable(file),
            file.stat().st_size,
            snippets,
        )
        deployed.next_step = next_step(outcome.plan, Path(task.path, name))
        seen(name, outcome)
        yield Solved(encodable(Path(task.path, name)), outcome.plan)


def _shared_lines(outcomes: list[Outcome], file: Path) -> dict[str, str]:
    """A task has one delegate, so it asks for the GPU only where each of its models does."""
    by_phone: dict[str, Ask] = {}
    for outcome in outcomes:
        for ask in (ask for ask in asks_of(outcome) if ask.runtime == MEDIAPIPE.name):
            agrees = by_phone.setdefault(ask.profile, ask).accelerators == ask.accelerators
            if not agrees or outcome.gpu_precision == "float32":
                by_phone[ask.profile] = structs.replace(ask, accelerators=["CPU"])
    return app_lines(encodable(file.name), [*by_phone.values()], in_float32=False)

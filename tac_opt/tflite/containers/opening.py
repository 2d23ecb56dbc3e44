"""From a path such as `bundle.task/detector.tflite` to the model that it means, and back."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tac_opt.base.errors import InputError
from tac_opt.base.files import PathLike, mapped, reporting, split_at_file, spooled
from tac_opt.base.text import first_few, plural, printable, shorten
from tac_opt.tflite.containers import litertlm, zips
from tac_opt.tflite.containers.member import HEAD_BYTES, Allowance, ContainerError, Member

MAX_DEPTH = 4
_NAMES_SHOWN = 50
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Located:
    """A file's bytes or a member's."""

    data: memoryview
    label: str  # for messages: the file's path, and the way from there
    route: tuple[Member, ...] = ()  # outermost first; empty for the file itself
    containers: tuple[memoryview, ...] = ()  # the bytes of what holds each of those


def locate_model(path: PathLike) -> Located:
    """Finds the bytes of the model that a path means. Only a compressed member is copied."""
    file, inside = split_at_file(path)
    whole = Located(_mapped(file, path), str(file if inside else path))
    return _Search().find(whole, _as_path(inside))


def member_names(path: PathLike) -> list[str]:
    """The paths of the models inside a container. A model, or a path into one, has none."""
    file, inside = split_at_file(path)
    return [] if inside else _Search().names(Located(_mapped(file, path), str(path)))


def _mapped(file: Path, path: PathLike) -> memoryview:
    with reporting(path, "read the model"):
        if file.exists() and not file.is_file():
            raise InputError(f"{path}: not a regular file; give the path of a .tflite file")
        if not file.stat().st_size:
            raise InputError(f"{path}: the file is empty; export or download the model again")
        return mapped(file)


def locate_in_stream(data: bytes, label: str) -> Located:
    """Finds the model in bytes that have no path by which to choose among members."""
    return _Search(has_path=False).find(Located(memoryview(data), label), "")


def is_container(head: bytes) -> bool:
    """Whether a file that starts so may hold models."""
    return _lister(head) is not None


def _is_model(head: bytes) -> bool:
    return head[4:8] == b"TFL3"


def _lister(head: bytes) -> Callable[[memoryview, Allowance], list[Member]] | None:
    if litertlm.matches(head):
        return litertlm.members
    return zips.members if zips.matches(head) and not _is_model(head) else None


def _as_path(name: str) -> str:
    """A spelling that is safe to print, and that survives being typed as part of a path."""
    return "/".join(part for part in printable(name).split("/") if part not in ("", "."))


def _by_name(members: list[Member]) -> dict[str, Member]:
    named: dict[str, Member] = {}
    repeats: Counter[str] = Counter()
    for member in members:
        name = stem = shorten(_as_path(member.name), _LONGEST_NAME) or "unnamed"
        while name in named:
            repeats[stem] += 1
            name = f"{stem}~{repeats[stem] + 1}"
        named[name] = member
    return named


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Turns a ContainerError into an InputError that names the container."""
    try:
        yield
    except ContainerError as error:
        raise InputError(f"{label}: {error}") from None


class _Search:
    """One look into one file."""

    def __init__(self, has_path: bool = True) -> None:
        self._has_path = has_path
        self._allowance = Allowance()

    def find(self, place: Located, wanted: str) -> Located:
        members = self._members(place)
        if members is None:
            if wanted:
                raise InputError(
                    f"{place.label}: not a container, so it has no member {wanted}; check the path"
                )
            return place
        for name in sorted(members, key=len, reverse=True) if wanted else ():
            if f"{wanted}/".startswith(f"{name}/"):
                return self.find(self._open(place, name, members[name]), wanted[len(name) + 1 :])
        models = dict(self._models(place, members))
        if len(models) == 1 and not wanted:
            return models.popitem()[1]()
        raise InputError(f"{place.label}: {self._choice(place, wanted, [*models], [*members])}")

    def names(self, place: Located) -> list[str]:
        return [name for name, _ in self._models(place, self._members(place) or {})]

    def _members(self, place: Located) -> dict[str, Member] | None:
        if (lister := _lister(bytes(place.data[:HEAD_BYTES]))) is None:
            return None
        with naming(place.label):
            if len(place.route) >= MAX_DEPTH:
                raise ContainerError(f"containers are nested over {MAX_DEPTH} deep")
            self._allowance.count(0)  # once it is spent, read no further list
            return _by_name(lister(place.data, self._allowance))

    def _open(self, place: Located, name: str, member: Member) -> Located:
        label = f"{place.label}/{name}"
        with naming(label):
            way = (*place.route, member), (*place.containers, place.data)
            return Located(member.load(), label, *way)

    def _models(
        self, place: Located, members: dict[str, Member]
    ) -> Iterator[tuple[str, Callable[[], Located]]]:
        """Each model's name, and how to open it.

        What is damaged counts as a model, so that its neighbour is never taken for the only one.
        """
        for name, member in members.items():
            if is_container(head := member.head()):
                try:
                    inner = self._open(place, name, member)
                    models = list(self._models(inner, self._members(inner) or {}))
                except InputError as error:
                    yield name, partial(_fail, error)
                else:
                    yield from ((f"{name}/{rest}", opener) for rest, opener in models)
            elif _is_model(head) or member.is_called_model:
                yield name, partial(self._open, place, name, member)

    def _choice(self, place: Located, wanted: str, models: list[str], members: list[str]) -> str:
        if not models:
            held = f", only {first_few(members)}" if members else ""
            return f"holds no TFLite model{held}; convert the model to .tflite first"
        problem = f"has no member {wanted}, and " if wanted else ""
        example = shlex.quote(f"{place.label if self._has_path else 'FILE'}/{models[0]}")
        return (
            f"{problem}holds {plural(len(models), 'model')}: {first_few(models, _NAMES_SHOWN)}; "
            f"choose one by its path, as in {example}"
        )


def _fail(error: InputError) -> Located:
    raise error


def repack(found: Located, content: memoryview, file: BinaryIO) -> None:
    """Writes the containers around a model with that content in its place. Every other member
    keeps its bytes and its place."""

    def write(depth: int, member: memoryview, sink: BinaryIO) -> None:
        old = found.containers[depth]
        kind = litertlm if litertlm.matches(bytes(old[:HEAD_BYTES])) else zips
        with naming(found.label):
            kind.write_replacing(old, found.route[depth].position, member, sink)

    for depth in reversed(range(1, len(found.route))):
        content = spooled(partial(write, depth, content))
    write(0, content, file)

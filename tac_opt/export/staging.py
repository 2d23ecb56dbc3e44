"""Replaces an earlier export all at once, and leaves every other file alone."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tac_opt.base import InputError, PathLike, check_outputs, reporting
from tac_opt.base.files import real_path, scratch_beside
from tac_opt.schemas.plan import PLAN_FILE, Plan


@contextmanager
def staged_folder(folder: Path, inputs: list[PathLike | None]) -> Iterator[Path]:
    """Yields an empty folder, whose files move to `folder` if the block succeeds."""
    with reporting(folder, "export"):
        real = real_path(folder)
        if real.exists() and not real.is_dir():
            raise InputError(f"{folder} is a file; -o needs a folder")
        real.parent.mkdir(parents=True, exist_ok=True)
        # Renames cannot cross file systems, so stage inside a folder that is one's root.
        inside = real.is_dir() and (real.is_mount() or not os.access(real.parent, os.W_OK))
        scratch = scratch_beside(real / PLAN_FILE if inside else real)
        new, old = scratch / "new", scratch / "old"
        try:
            new.mkdir(parents=True)
            old.mkdir()
            yield new
            if real.exists():
                _swap_files(folder, new, old, inputs)
            else:
                new.rename(real)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _swap_files(folder: Path, new: Path, old: Path, inputs: list[PathLike | None]) -> None:
    present = {path.name for path in folder.iterdir()}
    earlier = _earlier_export(folder) & present
    fresh = {path.name for path in new.iterdir()}
    check_outputs([folder / name for name in earlier | fresh], inputs)
    if foreign := sorted((fresh & present) - earlier):
        raise InputError(
            f"{folder / foreign[0]} is not from an earlier export; move it, or export elsewhere"
        )
    # The plan leaves first and arrives last, so that it never describes a mix of two exports.
    moves = [(folder / n, old / n) for n in sorted(earlier, key=lambda n: n != PLAN_FILE)]
    moves += [(new / n, folder / n) for n in sorted(fresh, key=lambda n: n == PLAN_FILE)]
    started = []
    try:
        for source, destination in moves:
            started.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(started):
            if not source.exists():
                destination.rename(source)
        raise


def _earlier_export(folder: Path) -> set[str]:
    if not (folder / PLAN_FILE).exists():
        return set()
    try:
        return Plan.load(folder / PLAN_FILE).exported_files()
    except InputError:
        return set()  # someone else's plan.json, which the caller refuses to replace

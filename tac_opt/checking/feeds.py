"""The inputs on which files are checked and timed. These functions run LiteRT: isolate them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tac_opt.base import Array, InputError, PathLike, shorten
from tac_opt.checking.reference import Reference
from tac_opt.checking.spill_store import SpillStore
from tac_opt.graph.entry_points import signature_ports
from tac_opt.model import Model
from tac_opt.runtime.execution import room_for
from tac_opt.runtime.litert import CpuModel, read_source
from tac_opt.runtime.runner import Implementation, Runner
from tac_opt.runtime.targets.job import Feed
from tac_opt.schemas.plan import PlannedFunction, PlannedSignature


def draw_feeds(
    source: Path | bytes,
    label: str,
    inputs: PathLike | None,
    signature: str | None,
    seed: int,
    calls: int,
    signatures: Sequence[PlannedSignature] | None = None,
) -> list[Feed]:
    """As `verify` draws them: rounds that call each entry point, on inputs that give numbers."""
    stored = read_source(source, label)
    reference = Reference.of(stored, source, label, room_for(stored, source))
    with SpillStore() as shelf:
        results = reference.results(
            [], signatures or signature_ports(stored), signature, inputs, seed, calls, shelf
        )
        # Where the usual inputs gave NaN, better ones come first, and they are enough.
        count = None if inputs else calls * len({result.call.entry.key for result in results})
        return [
            Feed(call.entry.key, {name: np.array(value) for name, value in call.inputs.items()})
            for call in (result.call for result in results[:count])
        ]


def at_stored_sizes(model: Model, feeds: Sequence[Feed], path: PathLike | None) -> list[Feed]:
    """The feeds that an accelerator can take: it compiles a file for the sizes that it stores."""

    def misfit(feed: Feed) -> str | None:
        for name, tensor in model.entries_by_key()[feed.key].inputs.items():
            if (shape := feed.inputs[name].shape) != tensor.shape:
                return (
                    f"{path}: {shorten(name)!r} has the shape {list(shape)}, but the plan is for "
                    f"{list(tensor.shape)}; make it with --input-shape"
                )
        return None

    if not (fitting := [feed for feed in feeds if not misfit(feed)]):
        raise InputError(misfit(feeds[0]))
    return fitting


def function_inputs(folder: PathLike, feeds: Sequence[Feed]) -> dict[str, list[list[Array]]]:
    """By name, what each function of an export reads in each call, when all run on the CPU."""
    runner, seen = Runner(folder), dict[str, list[list[Array]]]()

    def watched(function: PlannedFunction, path: Path) -> Implementation:
        on_cpu = CpuModel(path)

        def call(inputs: Sequence[Array]) -> list[Array]:
            seen.setdefault(function.name, []).append([np.array(value) for value in inputs])
            return on_cpu(inputs)

        return call

    for device in runner.plan.devices:
        runner.register(device, watched)
    for feed in feeds:
        runner(feed.inputs, feed.key)
    return seen

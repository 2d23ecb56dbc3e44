"""What the original model makes of `verify`'s calls."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from tac_opt.base import Array, InputError, PathLike, first_few, plural, shorten
from tac_opt.checking.checks import Check, Tally
from tac_opt.checking.spill_store import SpillStore
from tac_opt.checking.stimuli import Call, Stimuli
from tac_opt.graph.shapes import mark_dynamic
from tac_opt.graph.state import in_file_order, is_unseeded
from tac_opt.model import Model, Tensor
from tac_opt.runtime.difference import difference
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.execution import Tapped, within
from tac_opt.runtime.repeatable import repeatable
from tac_opt.runtime.runner import find_signature
from tac_opt.runtime.samples import load_samples
from tac_opt.schemas.plan import PlannedSignature


@dataclass(frozen=True)
class Result:
    """What the original made of one call."""

    call: Call
    values: Mapping[Tensor, Array]
    used_xnnpack: bool


@dataclass(frozen=True)
class Reference:
    model: Model
    source: Path | bytes | None  # if anything holds the model as it is
    label: str
    room: int

    @classmethod
    def of(cls, stored: Model, source: Path | bytes | None, label: str, room: int) -> "Reference":
        """In a form that gives the same results whenever it runs."""
        mark_dynamic(stored)
        model = repeatable(in_file_order(stored))
        return cls(model, source if model is stored else None, label, room)

    def replay(self, calls: list[Call], needs: list[Tensor], shelf: SpillStore) -> list[Result]:
        """From a fresh start. The results hold the `needs` too."""
        original, results = Tapped(self.model, needs, self.source, self.label), []
        with within(self.room, [original.execution]):
            for call in calls:
                entry = self.model.entries_by_key()[call.entry.key]
                values = shelf.keep(original.stream(entry.key, call.inputs))
                used_xnnpack = original.execution.xnnpack_failure is None
                results.append(Result(Call(entry, call.inputs), values, used_xnnpack))
        return results

    def results(
        self,
        needs: list[Tensor],
        signatures: Sequence[PlannedSignature],
        key: str | None,
        inputs: PathLike | None,
        seed: int,
        calls: int,
        shelf: SpillStore,
    ) -> list[Result]:
        """They hold the `needs` too. Without a `key` or `inputs`, every signature is called."""
        if calls < 1:
            raise InputError(f"--calls: {calls} would compare nothing; ask for 1 or more")
        samples = None
        if inputs is not None:
            named = signatures if key is None else [find_signature(signatures, key)]
            entry, samples = load_samples(inputs, named)
            key = entry.key
        keys = [own.key for own in signatures] if key is None else [key]
        # Of two signatures with one key, only the first can be called.
        ports = [find_signature(signatures, own) for own in dict.fromkeys(keys)]
        entries = self.model.entries_by_key()

        def tapped(taps: list[Tensor]) -> Tapped:
            return Tapped(self.model, needs + taps, self.source, self.label)

        stimuli = Stimuli([(entries[own.key], own) for own in ports], calls, seed, shelf)
        others = stimuli.with_other_integers() if samples is None else ()
        results = self._first_that_runs(chain([stimuli.calls(samples)], others), needs, shelf)
        values = [result.values for result in results]
        is_in_doubt = inputs is None and stimuli.may_give_blanks(self.model, values)
        if is_in_doubt and (better := stimuli.search(self.model, tapped, self.room)):
            # NaN may stay in a variable, so the inputs that give numbers go first.
            return self.replay(better + [result.call for result in results], needs, shelf)
        return results

    def _first_that_runs(
        self, attempts: Iterable[list[Call]], needs: list[Tensor], shelf: SpillStore
    ) -> list[Result]:
        failures = []
        for calls in attempts:
            try:
                return self.replay(calls, needs, shelf)
            except RuntimeFailure as failure:
                failures.append(failure)
        raise failures[0]


def judge_outputs(results: list[Result], outputs: list[Mapping[str, Array]]) -> Tally:
    tally = Tally(infinity_counts=False)
    name_signatures = len({result.call.entry.key for result in results}) > 1
    for result, actual in zip(results, outputs, strict=True):
        entry = result.call.entry
        for name, tensor in entry.outputs.items():
            found = difference(tensor, result.values[tensor], tensor, actual[name], False)
            tally.add(f"{entry.key}: {name}" if name_signatures else name, found, tensor, name)
    return tally


def failed(checks: list[Check]) -> list[Check]:
    """For a run in which no output had a value."""
    return [replace(check, uncompared=check.uncompared or "no value") for check in checks]


def reference_notes(
    model: Model, held: Collection[str], retyped: int, outputs: list[Check]
) -> list[str]:
    """`held` are the plan's signatures, and `retyped` counts its ops that got float weights."""
    notes = []
    if absent := [repr(shorten(e.key)) for e in model.entries() if e.key not in held]:
        notes.append(f"Signatures that the plan does not hold: {first_few(absent)}.")
    if dice := [op.describe(n) for n, op in model.all_ops() if is_unseeded(op)]:
        notes.append(
            f"Unseeded random numbers cannot be compared, so both sides got the same fixed ones "
            f"for {first_few(dice)}."
        )
    if retyped:
        notes.append(
            f"Both sides ran {plural(retyped, 'op')} with quantized weights in float, as the plan "
            "does. The original also rounds their inputs, which the end-to-end error includes."
        )
    if partly := [check for check in outputs if check.skipped and check.compared]:
        count = plural(sum(check.skipped for check in partly), "value")
        names = first_few([repr(shorten(check.name)) for check in partly])
        notes.append(f"Not compared, being NaN or infinite on both sides: {count} of {names}.")
    return notes

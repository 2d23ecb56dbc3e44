"""What the original model makes of `verify`'s calls."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tac_opt.base import Array, InputError, PathLike, first_few, plural, shorten
from tac_opt.graph.state import is_unseeded
from tac_opt.model import Model, Tensor
from tac_opt.runtime.checks import Check, Tally
from tac_opt.runtime.difference import difference
from tac_opt.runtime.execution import within
from tac_opt.runtime.probes import Tapped
from tac_opt.runtime.runner import find_signature
from tac_opt.runtime.shelf import Shelf
from tac_opt.runtime.stimuli import Call, Stimuli
from tac_opt.schemas.plan import PlannedSignature


@dataclass(frozen=True)
class Result:
    """What the original made of one call."""

    call: Call
    values: Mapping[Tensor, Array]


@dataclass(frozen=True)
class Reference:
    model: Model
    source: Path | bytes | None  # if anything holds the model as it is
    label: str
    room: int

    def results(
        self,
        needs: list[Tensor],
        signatures: Sequence[PlannedSignature],
        key: str | None,
        inputs: PathLike | None,
        seed: int,
        calls: int,
        shelf: Shelf,
    ) -> list[Result]:
        """They hold the `needs` too. Without a `key` or `inputs`, every signature is called."""
        if calls < 1:
            raise InputError(f"--calls: {calls} would compare nothing; ask for 1 or more")
        keys = [key] if key is not None or inputs else [own.key for own in signatures]
        # Of two signatures with one key, only the first can be called.
        ports = [find_signature(signatures, own) for own in dict.fromkeys(keys)]
        entries = self.model.entries_by_key()

        def tapped(taps: list[Tensor]) -> Tapped:
            return Tapped(self.model, needs + taps, self.source, self.label)

        def run(calls: list[Call]) -> list[Result]:
            with within(self.room, [original.execution]):
                return [
                    Result(c, shelf.keep(original.stream(c.entry.key, c.inputs))) for c in calls
                ]

        stimuli = Stimuli([(entries[own.key], own) for own in ports], calls, seed, shelf)
        original = tapped([])
        results = run(stimuli.calls(inputs))
        values = [result.values for result in results]
        is_in_doubt = inputs is None and stimuli.may_give_blanks(self.model, values)
        if is_in_doubt and (better := stimuli.search(self.model, tapped, self.room)):
            # NaN may stay in a variable, so the inputs that give numbers go first.
            return run(better + [result.call for result in results])
        return results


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
            "does. The original also rounds their inputs; --calibration measures the difference."
        )
    if partly := [check for check in outputs if check.skipped and check.compared]:
        count = plural(sum(check.skipped for check in partly), "value")
        names = first_few([repr(shorten(check.name)) for check in partly])
        notes.append(f"Not compared, being NaN or infinite on both sides: {count} of {names}.")
    return notes

"""`tac-opt verify` for a deployed file, which comes without its plan.

Where types or forms have changed, the outputs may not be those of the original. Then each op is
judged on the original's tensors, which the file's tensors are matched to by their names.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from tac_opt.base import Array, InputError, PathLike, shorten
from tac_opt.graph.calls import MARK_NAME, without_cpu_calls
from tac_opt.graph.extraction import extract
from tac_opt.graph.shapes import mark_dynamic
from tac_opt.graph.state import stateful_subgraphs
from tac_opt.graph.state_order import in_file_order
from tac_opt.model import Model, Op, Signature, Tensor
from tac_opt.runtime.checks import Tally, Verification
from tac_opt.runtime.deployed import DeployedFile
from tac_opt.runtime.difference import difference
from tac_opt.runtime.execution import room_for, within
from tac_opt.runtime.litert import read_source
from tac_opt.runtime.probes import Probe, Tapped
from tac_opt.runtime.reference import Reference, Result, failed, judge_outputs, reference_notes
from tac_opt.runtime.repeatable import repeatable
from tac_opt.runtime.shelf import Shelf
from tac_opt.tflite.container import model_source
from tac_opt.transforms.rewrite import Rewrite, rewritten
from tac_opt.transforms.rewrites.weights import WeightsToFloat, WeightsToFloat16, quantized_source

_COPY_SUFFIXES = ("_float32", "_int8", "_int16")


def compare_file(
    model_path: PathLike,
    path: PathLike,
    inputs: PathLike | None,
    signature: str | None,
    seed: int,
    calls: int,
) -> Verification:
    """Runs in a child process, since a bad file can crash LiteRT."""
    source = model_source(model_path)
    stored, file = read_source(source, str(model_path)), DeployedFile(path)
    mark_dynamic(stored)
    _check_ports(stored, file.model, f"{path} was not deployed from {model_path}")
    open_form = without_cpu_calls(file.model)
    retyped = _retyped_ops(stored, open_form)
    model = rewritten(stored, lambda _, op: retyped.get(op)) if retyped else stored
    model, room = repeatable(in_file_order(model)), room_for(stored, source)
    signatures = file.plan.signatures  # at the sizes that the file was solved for
    held = {own.key for own in signatures}
    reference = Reference(model, source if model is stored else None, str(model_path), room)

    with Shelf() as shelf:
        asked = (signatures, signature, inputs, seed, calls, shelf)
        results = reference.results([], *asked)
        actual = _outputs(file.model, file, results, shelf, room)
        outputs = judge_outputs(results, actual)
        functions, whole = Tally(infinity_counts=True), Tally(infinity_counts=False)
        is_probed = not all(check.ok for check in outputs.checks())
        is_probed &= _kinds_of_ops(open_form) != _kinds_of_ops(stored)
        # Probes of several entry points would not share their state.
        is_probed &= len(held) == 1 or not stateful_subgraphs(model)
        if is_probed:
            probes = {key: _probe(key, open_form, model, file.label) for key in held}
            results = reference.results([t for p in probes.values() for t in p.needs], *asked)
            with within(room, [own for probe in probes.values() for own in probe.executions]):
                for result in results:
                    key = result.call.entry.key
                    functions.add_in_order(key, probes[key].judge(result.values, {}))
        if is_probed and open_form is not file.model:
            inlined = _outputs(open_form, file, results, shelf, room)
            for result, expected, given in zip(results, inlined, actual, strict=True):
                for name, tensor in result.call.entry.outputs.items():
                    found = difference(tensor, expected[name], tensor, given[name], True)
                    whole.add(file.plan.model, found, tensor, name)
    checks = outputs.checks(judged=not is_probed)
    checks = checks if any(check.compared for check in checks) else failed(checks)
    notes = reference_notes(stored, held, len(retyped), checks)
    return Verification(checks, functions.checks(), whole.checks(), notes)


def _kinds_of_ops(model: Model) -> Counter[tuple[str, str, str]]:
    """Equal for two models if no op was rewritten or retyped."""
    ops = (op for _, op in model.all_ops() if not op.name.startswith(MARK_NAME))
    return Counter((op.type, op.name, op.inference_type) for op in ops if not op.is_weight_op)


def _check_ports(stored: Model, deployed: Model, mismatch: str) -> None:
    def ports(entry: Signature) -> list[dict[str, tuple[str, int]]]:
        sides = (entry.inputs, entry.outputs)
        return [{name: (t.dtype, len(t.shape)) for name, t in side.items()} for side in sides]

    entries = stored.entries_by_key()
    for key, entry in deployed.entries_by_key().items():
        if key not in entries:
            raise InputError(f"{mismatch}: that has no signature {shorten(key)!r}")
        if ports(entry) != ports(entries[key]):
            raise InputError(f"{mismatch}: the inputs or outputs differ")


def _outputs(
    form: Model, file: DeployedFile, results: list[Result], shelf: Shelf, room: int
) -> list[Mapping[str, Array]]:
    """Of the file, or of another form of it."""
    model = repeatable(in_file_order(form))
    tapped = Tapped(model, [], file.source if model is file.model else None, file.label)
    entries = model.entries_by_key()
    outputs = []
    with within(room, [tapped.execution]):
        for call in (result.call for result in results):
            values = tapped(call.entry.key, call.inputs)
            named = entries[call.entry.key].outputs.items()
            outputs.append(shelf.keep((name, values[tensor]) for name, tensor in named))
    return outputs


def _retyped_ops(stored: Model, deployed: Model) -> dict[Op, Rewrite]:
    """The ops whose quantized weights the file has in float, with the rewrite that does that."""
    constants = {(t.name, t.dtype) for _, op in deployed.all_ops() for t in op.operands if t.data}
    makers = {op.name: op for _, op in deployed.all_ops()}
    halving, widening = WeightsToFloat16(), WeightsToFloat()
    retyped: dict[Op, Rewrite] = {}
    for _, op in stored.all_ops():
        if op.type not in widening.op_types or not op.outputs or widening.mismatch(op):
            continue
        sources = [own for tensor in op.operands if (own := quantized_source(tensor))]
        if (maker := makers.get(op.name)) and any(map(quantized_source, maker.operands)):
            continue
        if any((f"{own.name}_float16", "float16") in constants for own in sources):
            retyped[op] = halving
        elif not all((own.name, own.dtype) in constants for own in sources):
            retyped[op] = widening
    return retyped


def _probe(key: str, deployed: Model, model: Model, label: str) -> Probe:
    entry, its = (next(e for e in own.entries() if e.key == key) for own in (deployed, model))
    graph, original = deployed.subgraphs[entry.subgraph], model.subgraphs[its.subgraph]
    made = [t for op in original.ops if not op.is_weight_op for t in op.outputs]
    made = [t for t in (*original.inputs, *made) if t.dtype != "resource"]
    counts = Counter(tensor.name for tensor in made)
    by_name = {tensor.name: tensor for tensor in made if counts[tensor.name] == 1}
    by_place = {(tensor.name, tensor.index): tensor for tensor in made}
    origins: dict[Tensor, Tensor] = {}
    for tensor in (t for op in graph.ops if not op.is_weight_op for t in op.outputs):
        origin = by_place.get((tensor.name, tensor.index)) or by_name.get(tensor.name)
        stems = (tensor.name.removesuffix(s) for s in _COPY_SUFFIXES if tensor.name.endswith(s))
        origin = origin or by_name.get(next(stems, None) or "\0")
        if origin is not None and len(origin.shape) == len(tensor.shape):
            origins[tensor] = origin
    for own, theirs in ((entry.inputs, its.inputs), (entry.outputs, its.outputs)):
        origins |= {tensor: theirs[name] for name, tensor in own.items()}
    ops = [op for op in graph.ops if not op.is_weight_op]
    piece = repeatable(in_file_order(extract(deployed, ops, entry.outputs, entry.inputs)))
    return Probe(replace(piece, signatures=[]), None, label, origins, model, its.subgraph, True)

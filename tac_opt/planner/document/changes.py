"""What became of each of the input's ops, and what that did to their cost and to the weights."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tac_opt.base import first_few, plural
from tac_opt.base.disjoint_sets import DisjointSets
from tac_opt.base.text import size
from tac_opt.formulation.candidates import Candidate
from tac_opt.formulation.instance import Instance
from tac_opt.graph.dataflow import Dataflow
from tac_opt.graph.extraction import weight_bytes, with_weight_ops
from tac_opt.model import COMPOSITE, Op
from tac_opt.placement import CPU
from tac_opt.planner.lowering.raising import Function, Raised
from tac_opt.planner.search import Found
from tac_opt.schemas.changes import Change, OpForm
from tac_opt.schemas.plan import PlacedOp, Rewriting
from tac_opt.transforms.cleanup import DROP_LEFTOVER
from tac_opt.transforms.op_map import OpMap
from tac_opt.transforms.passes.constants import FOLD_CONSTANTS
from tac_opt.transforms.passes.static_shapes import FOLD_STATIC_SHAPES
from tac_opt.transforms.passes.unrolling import UNROLL_LOOP
from tac_opt.transforms.rewrites.weights import WeightsToFloat
from tac_opt.transforms.summaries import SUMMARIES

_NOTED_GROWTH = 0.01
_SHOWN_OPS = 12  # of an example


def rewrite_names(instance: Instance, op: int, chosen: Sequence[Candidate | None]) -> list[str]:
    """The passes and rewrites that changed an op of the input. `chosen` is by the instance's."""
    parts = (chosen[part] for part in instance.op_map.parts(op))
    names = (name for part in parts if part and part.recipe for name in part.recipe.names)
    return list(dict.fromkeys([*instance.op_map.changes.get(op, ()), *names]))


def is_folded(op_map: OpMap, op: int) -> bool:
    """Whether one of the input's ops became a constant."""
    return not op_map.parts(op) and op_map.changes[op][-1] in (FOLD_CONSTANTS, FOLD_STATIC_SHAPES)


def fate(instance: Instance, op: int) -> str | None:
    """Why one of the input's ops does not run as an op of its own, if that is so."""
    op_map, ops = instance.op_map, instance.request.flow.ops
    if ops[op].type == COMPOSITE and op_map.parts(op) and op_map.heir(op) != op:
        return f"replaced by the ops of subgraph {ops[op].called_subgraphs[0]}, which hold its cost"
    if ops[op].called_subgraphs and op_map.parts(op) and UNROLL_LOOP in op_map.changes.get(op, ()):
        return "replaced by the ops that it would run, which hold its cost"
    if op_map.parts(op):
        return None
    if DROP_LEFTOVER in op_map.changes[op]:
        return "dropped with its subgraph, which nothing calls"
    heir = ops[op_map.hosts[op_map.carriers[op]]].index
    if is_folded(op_map, op):
        return f"folded into a constant of op {heir}, so it never runs"
    return f"merged into op {heir}, so it never runs"


def summarize(instance: Instance, ops: list[PlacedOp], functions: list[Function]) -> Rewriting:
    counts = Counter(name for op in ops if op.rewrite for name in op.rewrite.split("+"))
    before = weight_bytes(op for _, op in instance.request.flow.model.all_ops())
    after = weight_bytes(with_weight_ops([op for function in functions for op in function.ops]))
    return Rewriting(dict(counts.most_common()), before, after)


def list_changes(found: Found, raised: Raised, ops: list[PlacedOp]) -> list[Change]:
    """Those that save most come first."""
    names = {number: op.rewrite.split("+") for number, op in enumerate(ops) if op.rewrite}
    by_name: dict[str, list[int]] = {}
    for number, own in names.items():
        for name in own:
            by_name.setdefault(name, []).append(number)
    flow, op_map, sources = (
        found.instance.request.flow,
        found.instance.op_map,
        raised.lowering.sources,
    )
    running = (op for function in raised.functions for op in function.ops if op in sources)
    made = [(op_map.origins[sources[op]], op) for op in running] if names else []
    stored, changes = _stored_costs(found, raised) if names else [], []
    for name, members in by_name.items():
        group = _first_group(flow, {*members})
        before = [flow.ops[number] for number in sorted(group)]
        after = [op for origin, op in made if origin in group]
        others = dict.fromkeys(other for number in sorted(group) for other in names[number])
        changes.append(
            Change(
                name,
                SUMMARIES.get(name) or _respelled(before, after),
                [(ops[number].subgraph, ops[number].index) for number in members],
                [other for other in others if other != name],
                [*map(_form, before[:_SHOWN_OPS])],
                [*map(_form, after[:_SHOWN_OPS])],
                len(before),
                len(after),
                round(math.fsum(stored[n] / len(names[n]) for n in members), 6),
                round(math.fsum(ops[n].cost / len(names[n]) for n in members), 6),
            )
        )
    return sorted(changes, key=lambda change: change.cost_after - change.cost_before)


def _stored_costs(found: Found, raised: Raised) -> list[float]:
    """By op of the input, its price as it is stored: on the plan's device, or else on the CPU."""
    table, chosen = found.variants.stored.candidates, raised.lowering.chosen
    homes = np.array([chosen[op].site.device for op in found.instance.op_map.carriers])
    is_home = found.variants.stored.problem.site_devices == homes[:, None]
    there = np.where(is_home, table.plain_costs, np.inf).min(axis=1)
    costs = np.where(np.isfinite(there), there, table.plain_costs[:, CPU])
    return [*np.nan_to_num(costs, posinf=0).tolist()]


def _first_group(flow: Dataflow, members: set[int]) -> set[int]:
    """The members that edges among them connect with the first."""
    groups = DisjointSets[int]()
    for op in members:
        for earlier in members.intersection(flow.predecessors[op]):
            groups.join(op, earlier)
    first = groups.root(min(members))
    return {op for op in members if groups.root(op) == first}


def _form(op: Op) -> OpForm:
    inputs = [tensor.describe() for tensor in op.operands if not tensor.is_constant]
    return OpForm(op.kind, inputs, [tensor.describe() for tensor in op.outputs])


def _respelled(before: list[Op], after: list[Op]) -> str:
    old, new = (first_few([*dict.fromkeys(op.kind for op in ops)], 3) for ops in (before, after))
    return f"gave {old} another form" if old == new or not new else f"spelled {old} as {new}"


def flex_notes(instance: Instance) -> list[str]:
    note = (
        "No Flex op is left. Unless another model needs it, the app can drop TensorFlow's Flex "
        "library (on Android, tensorflow-lite-select-tf-ops). The baselines keep those ops, at "
        "guessed prices."
    )
    return [note] * instance.sheds_flex


def rewriting_notes(rewriting: Rewriting, ops: list[PlacedOp]) -> list[str]:
    notes, before, after = [], rewriting.weights_before, rewriting.weights_after
    if rewriting.ops:
        counts = first_few([f"{name} {count:,}" for name, count in rewriting.ops.items()], 3)
        notes.append(f"Rewritten: {plural(sum(bool(op.rewrite) for op in ops), 'op')} ({counts}).")
    if after > max(before * (1 + _NOTED_GROWTH), before + 4096):
        hint = "; --lossy-rewrites allows float16" * (WeightsToFloat.__name__ in rewriting.ops)
        notes.append(f"The weights grow from {size(before)} to {size(after)}{hint}.")
    return [" ".join(notes)] if notes else []

"""The forms of a whole graph that are priced: cleaned up, and fitted to an accelerator."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tac_opt.graph.annotations import annotate, annotate_merged
from tac_opt.graph.dataflow import Dataflow, trace
from tac_opt.graph.entry_points import leftover_subgraphs
from tac_opt.graph.loops import callers_first
from tac_opt.model import Model, Op, Shape, Subgraph, Tensor
from tac_opt.transforms import fusions, moves
from tac_opt.transforms.op_map import OpMap
from tac_opt.transforms.passes import (
    blockwise,
    dilation,
    flex,
    movement,
    recurrent,
    respelling,
    scatters,
    signing,
    spectra,
    static_shapes,
    tokens,
    transposed_convolutions,
    transposes,
    upsampling,
    variables,
    volumes,
)
from tac_opt.transforms.passes.booleans import booleans_to_floats
from tac_opt.transforms.passes.composites import inline_composites
from tac_opt.transforms.passes.constants import (
    FOLD_CONSTANTS,
    ConstantFolder,
    Evaluate,
    store_unpacked_outputs,
)
from tac_opt.transforms.passes.convolutions import DILATE, TRANSPOSE_CONV_TO_CONV
from tac_opt.transforms.passes.draft import Accelerator, Context, Draft, Pass
from tac_opt.transforms.passes.freezing import FREEZE_SIZES, freeze_sizes
from tac_opt.transforms.passes.idle_masks import drop_idle_masks, drop_infinite_bounds
from tac_opt.transforms.passes.integers import narrow_integers
from tac_opt.transforms.passes.layouts import fit_layouts, has_layout_rewrites
from tac_opt.transforms.passes.low_rank import exceeded_limit, reduce_ranks
from tac_opt.transforms.passes.norms import SAFE_NORM, make_norms_safe
from tac_opt.transforms.passes.settling import settle
from tac_opt.transforms.passes.variables import NUMBER_VARIABLES
from tac_opt.transforms.versions import lowest_version

LOWEST_VERSION, DROP_LEFTOVER = "LowestVersion", "DropLeftover"


def _is_fitted(draft: Draft) -> bool:
    return draft.context.accelerator is not None


def _may_retype(draft: Draft) -> bool:
    return draft.may_retype


def _is_numbered(draft: Draft) -> bool:
    return NUMBER_VARIABLES in draft.changed_by


def _refuses(is_suspect: Callable[[Tensor], object]) -> Callable[[Draft], bool]:
    """The condition that the accelerator refuses an op with such a tensor."""
    return lambda draft: (
        _is_fitted(draft)
        and any(draft.is_refused(op) for op in draft.ops if any(map(is_suspect, op.tensors)))
    )


def _exceeds_ranks(draft: Draft) -> bool:
    return _is_fitted(draft) and any(exceeded_limit(op, draft) for op in draft.ops)


def _has_new_reshapes(draft: Draft) -> bool:
    return not draft.changed_by.isdisjoint(["JoinCoordinates", "ReduceRank"])


def _has_new_layouts(draft: Draft) -> bool:
    return not draft.changed_by.isdisjoint(["BooleansToFloats", "FitLayout"])


def _lower_versions(draft: Draft) -> None:
    """A converter gives all the ops of a type the highest version that any of them needs."""

    def lowered(op: Op) -> list[Op] | None:
        version = lowest_version(op)
        return [replace(op, version=version)] if version < op.version else None

    draft.replace_each({op.type for op in draft.ops if op.version > 1}, lowered)


def _mend_overflowing_norms(draft: Draft) -> None:
    make_norms_safe(draft, lambda op: draft.sources(op)[0] in draft.context.overflowing)


def _annotate(draft: Draft) -> None:
    """Ops have new neighbours. Other forms share some of the tensors, and grow as wary."""
    annotate(Model([Subgraph("", draft.ops, draft.inputs, [*draft.roots])]))


def _repair(draft: Draft) -> None:
    if draft.context.repair:
        draft.is_repairing = True
        draft.context.repair(draft)
        draft.is_repairing = False


_REPAIR = Pass("", _repair, in_callees=True)  # it names its own steps
_FOLDING = Pass(FOLD_CONSTANTS, lambda draft: draft.context.folder.fold(draft))
_MERGING = [
    Pass("MergeTransposes", movement.drop_idle_transposes),
    Pass("MergeTransposes", movement.merge_transposes),
    Pass("MergeReshapes", movement.merge_reshapes),
]
# In the order in which they run. What these first ones make is shared by all forms.
_SETTLING = [
    Pass(FREEZE_SIZES, freeze_sizes),
    Pass("InlineComposite", inline_composites),
    Pass("", settle),
    flex.FLEX_TO_BUILTIN,  # for the subgraphs that are not settled
]
PASSES = [
    Pass(FOLD_CONSTANTS, lambda d: d.context.folder.densify(d), _refuses(lambda t: t.weight_op)),
    Pass(DILATE, dilation.dilate),
    Pass("RepeatToResize", upsampling.resize_repeats),
    Pass("Conv3dToConv2d", volumes.convolve_frames),
    # No accelerator has that kernel, so the survey for float16 must see this form too.
    Pass("FourierToMatmul", spectra.multiply_out_transforms, _is_fitted),
    Pass("StaticScatter", scatters.place_updates),
    Pass(blockwise.UNBLOCK_WEIGHTS, blockwise.unblock_weights, _may_retype),
    Pass(recurrent.SPELL_OUT_CELLS, recurrent.spell_out_cells, recurrent.may_spell_out),
    Pass("AssignLast", variables.assign_last, _is_fitted),
    Pass(NUMBER_VARIABLES, variables.number_variables, variables.numbers_variables, True),
    Pass("StridedSliceToSlice", variables.unmask_slices, _is_numbered),
    *fusions.PASSES,
    Pass("", _annotate, lambda draft: draft.changed_by - {FOLD_CONSTANTS, FREEZE_SIZES}),
    Pass("DropIdleMask", drop_idle_masks),
    Pass("DropInfiniteBound", drop_infinite_bounds),
    _REPAIR,
    Pass(SAFE_NORM, _mend_overflowing_norms, lambda d: d.context.overflowing, in_callees=True),
    Pass(signing.SIGN, signing.sign),
    Pass(TRANSPOSE_CONV_TO_CONV, transposed_convolutions.free_the_batch, _is_fitted),
    Pass(DILATE, partial(dilation.dilate, is_hybrid=True), _may_retype),
    Pass("BlocksToTransposes", dilation.spell_out_blocks, _is_fitted),
    Pass("StaticResult", static_shapes.make_results_static, _is_fitted),
    Pass("", static_shapes.refresh_dynamic_flags),
    Pass("Int64ToInt32", narrow_integers, _refuses(lambda tensor: tensor.dtype == "int64")),
    Pass("GatherToSlice", movement.slice_gathers),
    *_MERGING,
    Pass("CancelTransposes", transposes.cancel_transposes),
    Pass("PowerOfConstant", respelling.exponentiate, _is_fitted),
    Pass("JoinCoordinates", movement.join_coordinates, _is_fitted),
    Pass("ReduceRank", reduce_ranks, _exceeds_ranks),
    *(step._replace(applies=_has_new_reshapes) for step in (_FOLDING, *_MERGING)),
    *moves.AFTER_RANKS,
    *tokens.PASSES,
    Pass("SkipUnitAxes", respelling.skip_unit_axes, _is_fitted),
    Pass(LOWEST_VERSION, _lower_versions, in_callees=True),
    Pass("BooleansToFloats", booleans_to_floats, has_layout_rewrites),
    Pass("FitLayout", fit_layouts, has_layout_rewrites),
    *(step._replace(applies=_has_new_layouts) for step in _MERGING),
    *moves.LAST,
    Pass(FOLD_CONSTANTS, store_unpacked_outputs),
]
# These gain on some devices, and cost the others time or accuracy. So each makes a further form.
OPTIONAL = frozenset({tokens.PAD_TOKENS, signing.SIGN})


def without(names: Collection[str]) -> list[Pass]:
    return [step for step in PASSES if step.name not in names]


class Form(NamedTuple):
    """A graph that computes what the input does."""

    flow: Dataflow
    op_map: OpMap


def clean_up(
    flow: Dataflow,
    protected: Collection[int],
    evaluate: Evaluate,
    accelerator: Accelerator | None = None,
    overflowing: Collection[int] = (),
    frozen: Mapping[Tensor, Shape] | None = None,
    repair: Callable[[Draft], None] | None = None,
    passes: list[Pass] | None = None,
    moves_state: bool = False,
) -> Form:
    """Runs the `PASSES`. With an `accelerator`, they also remove what that refuses, which may cost
    more elsewhere. The other arguments are those of `Context`, with ops given by number."""
    settled = _settled(flow, frozenset(protected), evaluate, frozen or {}, accelerator is not None)
    first = settled[0].context
    context = first._replace(folder=copy(first.folder), accelerator=accelerator, added=[])
    unsafe = {flow.ops[op] for op in overflowing}
    context = context._replace(overflowing=unsafe, repair=repair, moves_state=moves_state)
    drafts = _run(
        without(OPTIONAL) if passes is None else passes, [d.fork(context) for d in settled]
    )
    leftovers = [drafts[number] for number in leftover_subgraphs(flow.model) if accelerator]
    if not any(draft.is_protected(op) for draft in leftovers for op in draft.graph.ops):
        for draft in leftovers:
            draft.discard(DROP_LEFTOVER)
    for draft in (draft for draft in drafts if draft.changes):
        annotate_merged(draft.uses)
    if not any(draft.changes for draft in drafts):
        return Form(flow, OpMap.identity(flow))
    drafts += context.added
    clean = trace(_assembled(flow.model, drafts))
    return Form(clean, OpMap.of(flow, clean, drafts))


def _settled(
    flow: Dataflow,
    protected: frozenset[int],
    evaluate: Evaluate,
    frozen: Mapping[Tensor, Shape],
    is_fitted: bool,
) -> list[Draft]:
    """Once for all the forms of a graph, since a long loop takes a while."""
    plain = _settled(flow, protected, evaluate, frozen, False) if is_fitted else None
    if plain and not any(draft.needs_fitting for draft in plain):
        return plain
    if (key := (protected, evaluate, *frozen.items(), is_fitted)) not in flow.derived:
        model, kept = flow.model, {flow.ops[op] for op in protected}
        folder, accelerator = ConstantFolder(model, evaluate), _TakesAll() if is_fitted else None
        context = Context(model, folder, accelerator, kept, (), frozen, None, False, [], {})
        flow.derived[key] = _run(_SETTLING, [Draft(graph, context) for graph in model.subgraphs])
    drafts: list[Draft] = flow.derived[key]
    return drafts


def _run(passes: list[Pass], drafts: list[Draft]) -> list[Draft]:
    model, arguments = drafts[0].context.model, drafts[0].context.arguments
    called = _called(model)
    for number in callers_first(model):
        for step in passes:
            if step.in_callees or number not in called or number in arguments:
                drafts[number].run(step)
    return drafts


def _called(model: Model) -> set[int]:
    return {index for _, op in model.all_ops() for index in op.called_subgraphs}


class _TakesAll:
    rewrites = ()

    def refuses(self, op: Op) -> bool:
        return False

    def rank_limit(self, op: Op) -> int | None:
        return None


def prepare(
    flow: Dataflow,
    protected: Collection[int],
    evaluate: Evaluate,
    repair: Callable[[Draft], None] | None,
    moves_state: bool = False,
    skipped: Collection[str] = (),
) -> Form:
    """Only up to the `repair`, which so sees the same graph for every accelerator."""
    passes = without(skipped)
    passes = passes[: passes.index(_REPAIR) + 1]
    return clean_up(flow, protected, evaluate, _TakesAll(), (), None, repair, passes, moves_state)


def _assembled(model: Model, drafts: list[Draft]) -> Model:
    """The drafts as a model. A subgraph that nothing calls any more stays as an empty one, so that
    others keep their numbers."""
    were_called = _called(model)
    graphs = [draft.subgraph() if draft.is_changed else draft.graph for draft in drafts]
    copies = {a: b for draft in drafts if draft.is_changed for a, b in draft.copies.items()}
    signatures = [signature.with_tensors(copies) for signature in model.signatures]
    result = replace(model, subgraphs=graphs, signatures=signatures)
    tops = {0, *(s.subgraph for s in signatures), *(set(range(len(graphs))) - were_called)}
    reached = tops.union(result.called_by(op for number in tops for op in graphs[number].ops))
    for number in were_called - reached:
        graphs[number] = Subgraph(graphs[number].name, [], [], [])
    return result

"""What keeps a plan from running on TFLite Micro: mostly ops with no kernel in any form."""

from collections.abc import Iterator

from tac_opt.base import InfeasibleError, first_few, plural, printable
from tac_opt.formulation.instance import Instance
from tac_opt.hardwares.compiled import compiled_for
from tac_opt.hardwares.micro_arena import scratch_requests
from tac_opt.model import Op
from tac_opt.placement import CPU

_SHOWN_KINDS = 5


def loadable_forms(forms: list[Instance]) -> list[Instance]:
    """Those that lack the fewest kernels. A deployed file may lack none."""
    counts = [len(_lacking(instance)) for instance in forms]
    best = [form for form, count in zip(forms, counts, strict=True) if count == min(counts)]
    request = best[0].request
    if request.one_file and (causes := _causes(best[0])):
        lines = ["TFLite Micro could not run the deployed file:", *causes]
        if min(counts) and (request.rewrites is None or request.keep_types):
            lines.append("Without --no-rewrites and --keep-types, another form may run.")
        raise InfeasibleError("\n  ".join(map(printable, lines)), causes)
    return best


def kernel_warnings(instance: Instance) -> Iterator[str]:
    if causes := _causes(instance):
        yield f"TFLite Micro cannot run the plan, so --deploy would refuse it: {'; '.join(causes)}"
    ops = (instance.flow.ops[number] for number in instance.candidates.without_kernel)
    if kinds := list(dict.fromkeys(op.kind for op in ops if _is_the_apps(op, instance))):
        yield (
            f"TFLite Micro has no kernel for {plural(len(kinds), 'custom op')} "
            f"({first_few(kinds, _SHOWN_KINDS)}); your app must register its own, with AddCustom"
        )


def _lacking(instance: Instance) -> list[int]:
    ops = instance.flow.ops
    return [n for n in instance.candidates.without_kernel if not _is_the_apps(ops[n], instance)]


def _is_the_apps(op: Op, instance: Instance) -> bool:
    is_foreign = op.custom_code.startswith("Flex") or compiled_for(op)
    return op.type == "CUSTOM" and not (is_foreign or instance.devices[CPU].lists(op))


def _causes(instance: Instance) -> list[str]:
    """Why the file would not run. Ops with the same refusal share a line."""
    by_reason: dict[str, list[int]] = {}
    for number in _lacking(instance):
        refusal = instance.candidates.by_op[number].no_kernel
        assert refusal is not None
        by_reason.setdefault(f"{refusal.reason} ({refusal.hint})", []).append(number)
    lines = [
        f"{instance.describe(first)}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in by_reason.items()
    ]
    more = ["and others"] * (len(lines) > _SHOWN_KINDS)
    return [*lines[:_SHOWN_KINDS], *more, *_other_signatures(instance)]


def _other_signatures(instance: Instance) -> Iterator[str]:
    """It loads every subgraph, but plans memory only from the first."""
    if not instance.devices[CPU].is_micro:
        return
    model, flow = instance.model, instance.flow
    if model.subgraphs[0].is_empty and len(model.subgraphs) > 1:
        yield "it calls only the first signature (export the model with this one alone)"
        return
    reached = {0, *model.called_by(model.subgraphs[0].ops)}
    others = (op for n, ops in enumerate(flow.subgraphs) if n not in reached for op in ops)
    if asking := [op for op in others if scratch_requests(flow.ops[op])]:
        yield (
            f"{instance.describe(asking[0])}: it crashes on an op with scratch space outside the "
            "first signature, the only one that it calls (keep just that one, with --signature)"
        )

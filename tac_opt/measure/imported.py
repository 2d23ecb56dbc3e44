"""Turns a `benchmark_model` profile into one device's costs."""

from pathlib import Path

from tac_opt.base import InputError, PathLike, first_few, plural, shorten
from tac_opt.measure.delegate_kernels import WEIGHTED, family, is_kernel, kernel_name, tie_kernels
from tac_opt.measure.profile_rows import Row, read_rows
from tac_opt.measure.verdicts import Measurement, Verdict, op_costs
from tac_opt.model import Model, Op
from tac_opt.schemas.costs import DeviceCosts
from tac_opt.transforms.precision.widen import can_widen

_XNNPACK_LAYOUTS = ("(nc", "(nd", "(nhwc", "(nwc")
_INLINED = "STABLEHLO_COMPOSITE"


class _OtherModelError(Exception):
    """The profile contradicts the model."""


def import_profile(model: Model, path: PathLike, device: str) -> Measurement:
    rows = read_rows(path)
    try:
        by_index = _tie_by_index(model, rows, path)
        by_order = _tie_by_order(model, rows, set(by_index.values()))
    except _OtherModelError as error:
        raise InputError(f"{path}: not a whole profile of this model: {error}") from None

    warnings = []
    accelerated = any(not _ran_on_cpu(row) for row in rows)
    if device != "CPU" and not accelerated:
        warnings.append(f"{path} shows only CPU kernels; their times are recorded as {device}'s")
    verdicts: dict[Op, Verdict] = {}
    used = set()
    for row, op in (by_index | by_order).items():
        if device != "CPU" and accelerated and _ran_on_cpu(row):
            verdicts[op] = Verdict(refusal="the delegate left it on the CPU when it was profiled")
        elif device != "CPU" or _ran_on_cpu(row):
            verdicts[op] = Verdict((verdicts.get(op, Verdict()).us or 0) + row.us)
        else:
            continue
        used.add(row)
    if not verdicts and (device == "CPU" or not accelerated):
        found = first_few(list(map(_describe, rows)))
        raise InputError(
            f"{path}: no row gives an op's CPU time ({found}); profile "
            "with --use_xnnpack=false, or name the delegate's device with --devices"
        )

    # A subgraph that did not run says nothing of what the device supports.
    ran = {row.subgraph for row in rows}
    placed = {op: index for index, op in model.all_ops() if not op.is_weight_op}
    missing = [op.describe(index) for op, index in placed.items() if op not in verdicts]
    verdicts = {op: Verdict() for op, index in placed.items() if index in ran} | verdicts
    if device == "GPU":
        verdicts = {op: verdict._replace(widened=can_widen(op)) for op, verdict in verdicts.items()}
    if inferred := used & by_order.keys():
        warnings.append(
            f"{plural(len(inferred), 'row')} of delegate kernels name no op, "
            "and are tied to ops by type and run order"
        )
    warnings += _untied([row for row in rows if row not in used], rows)
    if missing:
        warnings.append(
            f"no {device} figure for {plural(len(missing), 'op')}: {first_few(missing)}"
        )
    source = f"benchmark_model profile {Path(path).name}"
    return Measurement({device: DeviceCosts(source, op_costs(model, verdicts))}, warnings)


def _untied(unused: list[Row], rows: list[Row]) -> list[str]:
    """XNNPACK's row for a partition only repeats the time of its kernels' rows."""
    itemized = any(map(is_kernel, rows))
    return [
        f"{_describe(row)} ({row.us:g} us) is not tied to an op"
        + ("; it stands for a whole partition" if _is_partition(row) else "")
        for row in unused
        if not (itemized and _is_partition(row) and "xnnpack" in _type(row))
    ]


def _describe(row: Row) -> str:
    label = row.name if row.name.casefold().startswith("delegate/") else row.type
    return f"{row.place} {shorten(label)!r}"


def _type(row: Row) -> str:
    return row.type.casefold().partition("/")[0]  # a kernel's description may follow


def _is_partition(row: Row) -> bool:
    return "delegate" in _type(row) and not is_kernel(row)


def _ran_on_cpu(row: Row) -> bool:
    if is_kernel(row):
        return any(layout in kernel_name(row) for layout in _XNNPACK_LAYOUTS)
    return not _is_partition(row) or "xnnpack" in _type(row) or "flex" in _type(row)


def _bare(names: str) -> str:
    """Names without what the formats alter: CSV turns commas into tabs."""
    return "".join(names.replace(",", " ").split()).casefold()


def _label(op: Op) -> str:
    return _bare(f"[{''.join(tensor.name for tensor in op.outputs)}]")


def _tie_by_index(model: Model, rows: list[Row], path: PathLike) -> dict[Row, Op]:
    """Builtin kernels' rows carry their op's index, or in old versions only its outputs' names."""
    labelled: dict[tuple[int, str], list[Op]] = {}
    for subgraph, op in model.all_ops():
        labelled.setdefault((subgraph, _label(op)), []).append(op)
    names = {_bare(tensor.name) or "unknown" for g in model.subgraphs for tensor in g.tensors}
    has_inlined_ops = any(op.type == _INLINED for _, op in model.all_ops())
    rows_by_op: dict[Op, Row] = {}
    for row in rows:
        if is_kernel(row) or not row.name.startswith("["):
            continue
        if not 0 <= row.subgraph < len(model.subgraphs):
            raise _OtherModelError(f"{row.place} is in subgraph {row.subgraph}, which it lacks")
        ops = model.subgraphs[row.subgraph].ops
        outputs, _, index = row.name.rpartition("]")
        label, index = _bare(f"{outputs}]"), index.removeprefix(":")
        if _is_partition(row):
            if label != "[delegate]" and not any(label[1:].startswith(name) for name in names):
                raise _OtherModelError(f"it has no tensor {shorten(outputs[1:])!r} ({row.place})")
            continue
        if index.isdecimal() and len(index) < 10:
            found = ops[int(index) : int(index) + 1]
        else:
            found = labelled.get((row.subgraph, label), [])
        if len(found) > 1 or (not found and has_inlined_ops):
            continue
        if not found or not _agrees(row, label, found[0]):
            actual = found[0].describe(row.subgraph) if found else "no such op"
            raise _OtherModelError(
                f"{_describe(row)} is {shorten(row.name)!r}, where the model has {actual}"
            )
        if (first := rows_by_op.setdefault(found[0], row)) is not row:
            raise InputError(
                f"{path}: {first.place} and {row.place} time the same op; import one run at a time"
            )
    return {row: op for op, row in rows_by_op.items()}


def _agrees(row: Row, label: str, op: Op) -> bool:
    unnamed = label == "[builtin]" or not all(tensor.name for tensor in op.outputs)
    types = (op.type.casefold(), op.kind.casefold().partition("/")[0])
    return _type(row) in types and (unnamed or label == _label(op))


def _tie_by_order(model: Model, rows: list[Row], timed: set[Op]) -> dict[Row, Op]:
    """Accounts for the ops that have no row of their own."""
    kernels = list(filter(is_kernel, rows))
    delegated = bool(kernels) or any(map(_is_partition, rows))
    ran = {row.subgraph for row in rows}
    rest = {
        op: index
        for index, op in model.all_ops()
        if index in ran and op not in timed and not op.is_weight_op and op.type != _INLINED
    }
    indexed = all(row.name[-1:].isdecimal() for row in rows if row.name.startswith("["))
    if rest and not delegated and indexed:
        raise _OtherModelError(
            f"no row for {first_few([op.describe(i) for op, i in rest.items()])}"
        )
    if len(ran) > 1:
        return {}  # kernels of all subgraphs share one numbering
    tied = tie_kernels(kernels, rest)
    weighted = [row for row in kernels if family(row) == WEIGHTED]
    if any(row not in tied for row in weighted):
        raise _OtherModelError(
            f"its {len(weighted)} convolution and fully connected kernels do not match the model's "
            f"{plural(sum(op.type in WEIGHTED for op in rest), 'such op')}; if the delegate "
            "rearranged them, profile without it (--use_xnnpack=false)"
        )
    return tied

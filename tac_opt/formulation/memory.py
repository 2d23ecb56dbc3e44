"""A device's limit on the weights that it holds."""

from collections.abc import Hashable, Sequence

from tac_opt.formulation.boundaries import STORED, WIDENED
from tac_opt.formulation.candidates import CandidateTable
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import DTYPE_BITS, Op, Tensor
from tac_opt.placement import Budget
from tac_opt.transforms.precision.narrow import NARROW_DTYPES
from tac_opt.transforms.precision.widen import WEIGHTED_OPS


def memory_budgets(
    ops: Sequence[Op], table: CandidateTable, devices: Sequence[Hardware]
) -> list[Budget]:
    """One for each device whose limit some placement could pass."""
    budgets = []
    for number, device in enumerate(devices):
        if (limit := device.spec.weight_memory) is None:
            continue
        items: dict[Hashable, tuple[int, list[tuple[int, int]]]] = {}
        for op, candidates in enumerate(table.by_op):
            for site in (site for site in candidates.by_site if site.device == number):
                for tensor in (t for t in ops[op].operands if t.is_constant):
                    for key, size in _held(tensor, site.dtype, _role(ops[op], tensor)):
                        uses = items.setdefault(key, (size, []))[1]
                        uses.append((op, table.sites.index(site)))
        if sum(size for size, _ in items.values()) > limit:
            budgets.append(Budget(memory_name(device), number, limit, list(items.values())))
    return budgets


def memory_name(device: Hardware) -> str:
    """How plans and messages call the limit."""
    return f"the {device.name} weight memory of {device.spec.weight_memory:,} bytes"


def _role(op: Op, tensor: Tensor) -> str:
    roles = zip(("data", "weights", "bias"), WEIGHTED_OPS.get(op.type, ()), strict=False)
    return next((role for role, position in roles if op.input(position) is tensor), "data")


def _held(tensor: Tensor, dtype: str, role: str) -> list[tuple[Hashable, int]]:
    """The buffers that a constant puts into an exported function, with their sizes."""
    if dtype == WIDENED and tensor.is_quantized:
        return [((tensor.data, dtype), 4 * tensor.elements)]
    if dtype in NARROW_DTYPES and tensor.dtype == "float32":
        # Weights take 8 bits in either dtype, and a bias four times the activations' width.
        width = {"data": DTYPE_BITS[dtype], "weights": 8, "bias": 4 * DTYPE_BITS[dtype]}[role] // 8
        return [((tensor.data or tensor, dtype, role), width * tensor.elements)]
    while tensor.weight_op is not None:
        tensor = tensor.weight_op.operands[0]
    parts = [tensor, *filter(None, tensor.companions)]
    return [((t.data or t, STORED), t.data.size if t.data else t.nbytes) for t in parts]

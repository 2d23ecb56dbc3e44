"""A device's limit on the weights that it holds."""

from collections.abc import Hashable, Sequence

from tac_opt.forms.narrow import NARROW_FORMS
from tac_opt.forms.widen import WEIGHTED_OPS
from tac_opt.formulation.boundaries import STORED, WIDENED
from tac_opt.formulation.options import Options
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import DTYPE_BITS, Op, Tensor
from tac_opt.problem import Budget


def memory_budgets(
    ops: Sequence[Op], options: Options, devices: Sequence[Hardware]
) -> list[Budget]:
    budgets = []
    for number, device in enumerate(devices):
        if (limit := device.spec.weight_memory) is None:
            continue
        items: dict[Hashable, tuple[int, list[tuple[int, int]]]] = {}
        for op, menu in enumerate(options.menus):
            for site in (site for site in menu.offers if site.device == number):
                for tensor in (t for t in ops[op].operands if t.is_constant):
                    for key, size in _held(tensor, site.form, _role(ops[op], tensor)):
                        uses = items.setdefault(key, (size, []))[1]
                        uses.append((op, options.sites.index(site)))
        if sum(size for size, _ in items.values()) > limit:
            name = f"the {device.name} weight memory of {limit:,} bytes"
            budgets.append(Budget(name, limit, list(items.values())))
    return budgets


def _role(op: Op, tensor: Tensor) -> str:
    roles = zip(("data", "weights", "bias"), WEIGHTED_OPS.get(op.type, ()), strict=False)
    return next((role for role, position in roles if op.input(position) is tensor), "data")


def _held(tensor: Tensor, form: str, role: str) -> list[tuple[Hashable, int]]:
    """The buffers that a constant puts into an exported function, with their sizes."""
    if form == WIDENED and tensor.is_quantized:
        return [((tensor.data, form), 4 * tensor.elements)]
    if form in NARROW_FORMS and tensor.dtype == "float32":
        # Weights take 8 bits in either form, and a bias four times the activations' width.
        width = {"data": DTYPE_BITS[form], "weights": 8, "bias": 4 * DTYPE_BITS[form]}[role] // 8
        return [((tensor.data or tensor, form, role), width * tensor.elements)]
    while tensor.weight_op is not None:
        tensor = tensor.weight_op.operands[0]
    parts = [tensor, *filter(None, tensor.companions)]
    return [((t.data or t, STORED), t.data.size if t.data else t.nbytes) for t in parts]

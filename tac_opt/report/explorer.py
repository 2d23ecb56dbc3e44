"""Node data that colours a model in Model Explorer, by device and by cost."""

from collections.abc import Callable

from tac_opt.model import Model
from tac_opt.planner.pipeline import Outcome
from tac_opt.report.style import device_colours, unit_name
from tac_opt.schemas.json_files import Json
from tac_opt.schemas.plan import PlacedOp

# One hue, light enough throughout for black labels.
_COST_GRADIENT = ((0, "#fff5eb"), (1, "#f16913"))


def node_data(outcome: Outcome) -> dict[str, Json]:
    """Two documents, `device` and `cost`, for the viewer's flatbuffer adapter."""
    plan = outcome.plan
    colours = device_colours(plan)
    ids = _graph_ids(outcome.found.stored.model)

    def document(result: Callable[[PlacedOp], Json], **settings: object) -> Json:
        graphs: dict[int, Json] = {number: {} for number in ids}
        for op in plan.ops:
            if op.subgraph in graphs:
                graphs[op.subgraph][str(op.index)] = result(op)
        return {ids[n]: {**settings, "results": by_op} for n, by_op in graphs.items() if by_op}

    def device(op: PlacedOp) -> Json:
        colour = colours[op.device]
        return {"value": op.device, "bgColor": colour, "textColor": _label_colour(colour)}

    basis = "measured or estimated" if plan.measured else "estimated"
    return {
        "device": document(device, name="device"),
        "cost": document(
            lambda op: {"value": op.cost},
            name=f"{basis} cost ({unit_name(plan.unit)})",
            gradient=[{"stop": stop, "bgColor": colour} for stop, colour in _COST_GRADIENT],
        ),
    }


def _graph_ids(model: Model) -> dict[int, str]:
    """The adapter's id for each subgraph. Of several with one id, only the first gets data."""
    keys = {signature.subgraph: signature.key for signature in reversed(model.signatures)}
    numbers: dict[str, int] = {}
    for number, graph in enumerate(model.subgraphs):
        fallback = f"subgraph_{number}" if number else "main"
        numbers.setdefault(graph.name or keys.get(number) or fallback, number)
    return {number: name for name, number in numbers.items()}


def _label_colour(background: str) -> str:
    red, green, blue = bytes.fromhex(background.removeprefix("#"))
    return "#ffffff" if 0.299 * red + 0.587 * green + 0.114 * blue < 100 else "#000000"

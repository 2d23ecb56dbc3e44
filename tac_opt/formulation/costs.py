"""The cost file that `tac-opt measure` writes and `solve --costs` reads."""

import hashlib
from pathlib import Path

import msgspec
from msgspec import Struct

from tac_opt.errors import InputError
from tac_opt.files import MIB, PathLike, read_text, reporting
from tac_opt.formulation.boundaries import STORED, WIDENED, Site
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.spec import Count, Price
from tac_opt.plan import check_format
from tac_opt.rewrites.folding import Folded

COSTS_FORMAT = 1
MAX_COSTS_BYTES = 256 * MIB


class OpCost(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One op on one device: a time, a refusal, or neither if it runs but has no figure."""

    subgraph: Count
    index: Count
    us: Price | None = None
    refusal: str | None = None
    widened: bool = False


class DeviceCosts(Struct, omit_defaults=True, forbid_unknown_fields=True):
    source: str  # how the figures were obtained
    ops: list[OpCost]
    # These replace the profile's keys of the same names.
    launch_cost: Price | None = None
    transfer_fixed: Price | None = None
    upload_per_byte: Price | None = None
    download_per_byte: Price | None = None
    conversion_per_element: Price | None = None

    def overrides(self) -> dict[str, float]:
        fields = msgspec.structs.asdict(self)
        return {key: value for key, value in fields.items() if isinstance(value, float)}


class Costs(Struct, kw_only=True, forbid_unknown_fields=True):
    format: int = COSTS_FORMAT
    model: str
    model_sha256: str
    input_shapes: dict[str, list[int]] = {}  # as given with --input-shape
    devices: dict[str, DeviceCosts]


def file_sha256(path: PathLike) -> str:
    with reporting(path, "read the model"), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_costs(path: PathLike, model: PathLike) -> Costs:
    text = read_text(path, "cost file", MAX_COSTS_BYTES)
    try:
        check_format(text, COSTS_FORMAT, path)
        costs = msgspec.json.decode(text, type=Costs)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path}: not a cost file: {error}; it is plain JSON, without comments, "
            "as tac-opt measure writes it"
        ) from None
    if costs.model_sha256.lower() != (actual := file_sha256(model)):
        raise InputError(
            f"{path}: measured on another model, {costs.model} (hash {costs.model_sha256[:12]}), "
            f"not on {model} ({actual[:12]}); run tac-opt measure on this one"
        )
    costs.devices = {name.upper(): device for name, device in costs.devices.items()}
    return costs


def measurements(
    costs: Costs, flow: Dataflow, devices: list[str], path: PathLike | None, folded: Folded | None
) -> dict[int, dict[Site, OpCost]]:
    """The file's entries by placed op and site."""
    numbers = {place: number for number, place in enumerate(flow.places())}
    found: dict[int, dict[Site, OpCost]] = {}
    for device in costs.devices.keys() & set(devices):
        for entry in costs.devices[device].ops:
            place = (entry.subgraph, entry.index)
            if folded and (place in folded.removed or (entry.refusal and place in folded.changed)):
                continue
            if (number := numbers.get(place)) is None:
                raise InputError(
                    f"{path}: {device} lists op {entry.subgraph}:{entry.index}, which is not a "
                    "placed op of the model; `tac-opt ops` lists them"
                )
            site = Site(devices.index(device), WIDENED if entry.widened else STORED)
            found.setdefault(number, {})[site] = entry
    return found

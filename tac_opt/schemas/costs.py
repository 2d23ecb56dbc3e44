"""The cost file that `tac-opt measure` and `tune` write, and `solve --costs` reads."""

from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from tac_opt.base import MIB

COSTS_FORMAT = 1
MAX_COSTS_BYTES = 256 * MIB
MAX_PRICE = 1e18
UNSCALED = "unscaled"  # every form of an op in a normalization, until that is rescaled

Price = Annotated[float, Meta(ge=0, le=MAX_PRICE)]
Count = Annotated[int, Meta(ge=0, le=2**60)]
Family = Literal[
    "convolution",
    "depthwise",
    "matmul",
    "recurrent",
    "pooling",
    "resize",
    "reduction",
    "elementwise",
    "transcendental",
    "movement",
    "other",
]


class Verdict(NamedTuple):
    """A device's answer on one op: a time, a refusal, or neither if it runs with no figure."""

    us: float | None = None
    refusal: str | None = None
    widened: bool = False


class OpCost(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One op on one device: a time, a refusal, or neither if it runs but has no figure."""

    subgraph: Count
    index: Count
    us: Price | None = None
    refusal: str | None = None
    widened: bool = False


class FormCost(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A compiler's answer on an op that a plan may make by rewriting or retyping."""

    us: Price | None = None
    refusal: str | None = None


class OpFault(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """An op that the device took, and then got wrong or failed on."""

    subgraph: Count
    index: Count
    cause: str
    # The `form_key` of the op or of a part of it; None for every form; or UNSCALED.
    form: str | None = None


class TunedPrices(Struct, forbid_unknown_fields=True):
    """Keys of a profile, as `tac-opt tune` corrected them. They hold only for that profile."""

    profile: str
    op_cost_scale: Price
    family_scale: dict[Family, Price]
    launch_cost: Price
    transfer_fixed: Price
    cut_cost: Price
    upload_per_byte: Price
    download_per_byte: Price
    conversion_per_element: Price
    threads: Count | None = None
    priced_threads: Count | None = None


class DeviceCosts(Struct, omit_defaults=True, forbid_unknown_fields=True):
    source: str  # how the figures were obtained
    ops: list[OpCost]
    # These replace the profile's keys of the same names.
    launch_cost: Price | None = None
    transfer_fixed: Price | None = None
    upload_per_byte: Price | None = None
    download_per_byte: Price | None = None
    conversion_per_element: Price | None = None
    threads: Count | None = None  # of the CPU, where they are known
    # From a vendor's compiler.
    chip: str | None = None
    failure: str | None = None  # why it stops on the whole model
    forms: dict[str, FormCost] = {}  # by `graph.op_signature.form_key`
    # From tuning.
    tuned: TunedPrices | None = None
    faults: list[OpFault] = []

    @property
    def has_times(self) -> bool:
        entries: list[OpCost | FormCost] = [*self.ops, *self.forms.values()]
        return any(entry.us is not None for entry in entries)

    def overrides(self) -> dict[str, object]:
        """The profile's keys that were measured. A timed transfer includes what a cut costs."""
        if self.tuned is not None:
            return {k: v for k, v in msgspec.structs.asdict(self.tuned).items() if k != "profile"}
        fields = msgspec.structs.asdict(self)
        fields["cut_cost"] = None if self.transfer_fixed is None else 0.0
        return {key: value for key, value in fields.items() if isinstance(value, float)}


class Costs(Struct, kw_only=True, forbid_unknown_fields=True):
    """The whole file, which is tied to one model by its hash."""

    format: int = COSTS_FORMAT
    model: str
    model_sha256: str
    input_shapes: dict[str, list[int]] = {}  # as given with --input-shape
    devices: dict[str, DeviceCosts]

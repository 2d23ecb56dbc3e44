"""The plan: a solve's result, and the schema of its JSON. See docs/reference/reports.md."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tac_opt.base import MIB, PathLike, write_bytes
from tac_opt.schemas.changes import Change, Refused
from tac_opt.schemas.explanation import Explanation
from tac_opt.schemas.fleet import FleetScore, Growth, Member
from tac_opt.schemas.json_files import load_json, to_json
from tac_opt.schemas.precision import Agreement, Float16Report, GpuPrecision
from tac_opt.schemas.tuning import Tuning

PLAN_FORMAT = 1
MAX_PLAN_BYTES = 1024 * MIB
PLAN_FILE = "plan.json"
MODEL_FILE = "model.tflite"
RTMETA_FILE = "model.rtmeta"
HANDOFF_FILE = "handoff.json"
ON_THREADS = "cpu:"  # starts the name of a baseline with another number of threads
_REMEDY = "make one with tac-opt solve"

Prover = Literal["presolve", "cp-sat"]
# A plan names only files of its own kind inside its own folder.
_FILE_NAMES = r"\A(func_[\w-]+\.tflite|(state|constant)_\w+\.npy)\Z"
FileName = Annotated[str, Meta(pattern=_FILE_NAMES)]


def is_export_name(name: str) -> bool:
    """Whether an export may write such a file, on a file system that ignores letter case too."""
    fixed = (PLAN_FILE, MODEL_FILE, RTMETA_FILE, HANDOFF_FILE)
    return name.lower() in fixed or bool(re.match(_FILE_NAMES, name.lower()))


def plan_file(path: PathLike) -> PathLike:
    """The file itself, or the plan in an exported folder."""
    return Path(path, PLAN_FILE) if os.path.isdir(path) else path  # noqa: PTH112 (never raises)


class Cost(Struct):
    total: float
    ops: float
    transfers: float
    conversions: float
    launches: float


class Baseline(Cost):
    feasible: bool
    partitions: dict[str, int]
    violations: list[str]
    devices: list[str] = []  # by entry of the plan's `ops`
    period: float | None = None
    loads: dict[str, float] = {}
    wrong: list[str] = []  # the kinds of op that it gives to a device which may get them wrong

    @property
    def objective_value(self) -> float:
        return self.total if self.period is None else self.period


class PlacedOp(Struct, gc=False):
    subgraph: int
    index: int
    type: str
    name: str
    device: str
    inference_type: str
    rewrite: str | None
    function: str
    cost: float
    reason: str
    custom_code: str | None = None
    composite: str | None = None  # its name, if it is one

    @property
    def kind(self) -> str:
        """The type as users know it."""
        return self.composite or self.custom_code or self.type


class CarriedOptions(Struct):
    """The custom options that a filter attached to a function's ops."""

    type_url: str
    value: bytes  # base64 in JSON
    fingerprint: str


class PlannedFunction(Struct, omit_defaults=True):
    name: str
    interface_name: str
    subgraph: int
    device: str
    inference_type: str
    partition: int
    ops: list[int]
    cost: float
    overhead: float  # its share of the transfers, conversions and launches
    inputs: list[int]
    outputs: list[int]
    constants: list[int]
    custom_options: CarriedOptions | None
    weight_bytes: int | None = None
    activation_bytes: int | None = None  # at their peak
    file: FileName | None = None
    origins: list[tuple[int, int]] = []  # (tensor of the file, tensor of the input model)
    runs: int = 1  # how often it runs, as a loop's body does; its costs cover all those runs
    scratch_bytes: int | None = None  # what LiteRT's CPU kernels take besides

    @property
    def nbytes(self) -> int:
        return (self.weight_bytes or 0) + (self.activation_bytes or 0) + (self.scratch_bytes or 0)


class Port(Struct, omit_defaults=True):
    """An input or output of a signature."""

    name: str
    id: int
    dtype: str
    shape: Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(max_length=64)]
    shape_signature: list[int]
    scale: float | None = None  # if it is quantized: real = scale * (stored - zero_point)
    zero_point: int | None = None


class PlannedSignature(Struct):
    key: str
    subgraph: int
    inputs: list[Port]
    outputs: list[Port]
    total: float | None = None  # of one call, with the subgraphs that it runs


class StoredValue(Struct, omit_defaults=True):
    """An output that no function produces, or a variable that is kept between calls."""

    id: int
    name: str
    subgraph: int | None  # None for state, which all subgraphs share
    file: FileName | None = None


class Selection(Struct):
    """What one filter or pin selected."""

    label: str
    effect: str
    ops: list[tuple[int, int]]  # (subgraph, index)
    overruled: int


class AccuracyTrial(Struct):
    """A placement that was run on the calibration data."""

    total: float
    error: float
    retyped_ops: int


class Accuracy(Struct):
    max_error: float | None
    measured_error: float
    binding: bool  # if so, the cheapest placement was beyond the budget
    trials: list[AccuracyTrial]
    agreement: Agreement | None = None  # of the plan's outputs with the input's
    arithmetic: dict[str, float] = {}  # its shares in int8, int16 and float

    def describe_arithmetic(self) -> str:
        return ", ".join(f"{share:.0%} in {kind}" for kind, share in self.arithmetic.items())


class Sizes(Struct):
    """In bytes."""

    input_weights: int
    function_weights: int  # in the functions' files together
    functions: int
    model: int


class Rewriting(Struct):
    """What the rewrites did."""

    ops: dict[str, int]  # by rewrite, how many of the input's ops it changed
    weights_before: int  # in bytes
    weights_after: int


class Assumed(Struct):
    """The hardware that the profile stands for."""

    description: str
    cpu_threads: int | None
    median_errors: dict[str, float | None]  # by device that the profile prices; None if unknown


class Mark(Struct):
    """A change to the deployed file that steers the runtime, and leaves the results alone."""

    kind: str  # one of a backend's `mark_kinds`
    subgraph: int
    name: str  # of the tensor that is fenced, or of the first op that is hidden
    cost: float


class Compilation(Struct):
    """What a vendor's compiler made of the deployed file."""

    compiler: str
    partitions: int
    sram_bytes: int | None = None  # Vela's figures
    flash_bytes: int | None = None


class FileCheck(Struct):
    """One run of the deployed file beside the input, or one that could not be made."""

    runtime: str  # as `--runtime` spells it
    device: str
    passed: bool | None  # None if it could not be checked
    error: float | None = None  # the largest at any output, if outputs were compared
    detail: str = ""  # what ran, what went wrong, or what this machine lacks
    precision: GpuPrecision | None = None  # in which an accelerator computed
    agreement: Agreement | None = None  # of its outputs with the CPU's


class Deployment(Struct, kw_only=True):
    """The one file of `--deploy`."""

    file: str
    accelerators: list[str]  # what the app must ask for
    gpu_precision: GpuPrecision = "float16"  # likewise
    cost_of_one_file: float | None  # over separate files; None if the search stopped first
    marks: list[Mark]
    size: int
    oldest_runtime: str | None  # a release of TensorFlow Lite
    input_oldest_runtime: str | None
    compilation: Compilation | None
    snippets: dict[str, str]  # by language
    runtimes: list[str] = []  # that it is made for
    checks: list[FileCheck] = []  # empty with --no-check
    repairs: list[str] = []  # what was wrong with the files that were tried before it
    growth: Growth | None = None  # None if nothing limits it
    next_step: str = ""  # the one thing that is most worth doing now


class Plan(Struct, kw_only=True):
    """The result of `solve`, field for field as in its JSON."""

    format: int = PLAN_FORMAT
    model: str
    profile: str
    assumed: Assumed | None = None
    devices: list[str]
    kinds: dict[str, str] = {}  # by device that a `count` made: its name in the profile
    objective: Literal["latency", "throughput"] = "latency"
    status: Literal["optimal", "feasible"]
    proved_by: Prover | None = None
    unit: str
    cost: Cost
    period: float | None = None  # with the objective `throughput`
    loads: dict[str, float] = {}  # by device, with that objective
    lower_bound: float  # on the period if there is one, or else on the total
    measured: float  # the part of the total that is not an estimate
    compiler_estimate: float = 0.0  # the part that a vendor's compiler predicted
    partitions: dict[str, int]
    accelerated: float | None = None  # the share of the arithmetic
    best_baseline: str | None = None
    baselines: dict[str, Baseline]
    ops: list[PlacedOp]
    rewriting: Rewriting | None = None
    refused: list[Refused] = []
    changes: list[Change] = []
    functions: list[PlannedFunction]
    signatures: list[PlannedSignature]
    constants: list[StoredValue]
    state: list[StoredValue]
    rules: list[Selection]
    notes: list[str]
    warnings: list[str]
    accuracy: Accuracy | None = None
    float16: Float16Report | None = None  # None for a mere estimate at the stock precision
    explanation: Explanation | None = None
    exported: bool = False
    sizes: Sizes | None = None  # of the export
    deploy: Deployment | None = None
    fleet: list[Member] = []  # that share the file. The other fields describe the first
    fleet_score: FleetScore | None = None
    tuning: Tuning | None = None

    def __post_init__(self) -> None:
        """Of baselines that tie, one that an app can really use is named."""
        feasible = [name for name, baseline in self.baselines.items() if baseline.feasible]
        feasible.sort(key=lambda name: (name != "cpu", not name.startswith("delegate:")))
        values = {name: self.baselines[name].objective_value for name in feasible}
        self.best_baseline = min(values, key=values.__getitem__, default=None)

    @property
    def objective_value(self) -> float:
        """The period if the objective is throughput, or else the total."""
        return self.cost.total if self.period is None else self.period

    @property
    def rival(self) -> str | None:
        """The best baseline, or the input on more CPU threads than the plan has, if faster."""
        names = [name for name in self.baselines if name.startswith(ON_THREADS)]
        names[:0] = filter(None, [self.best_baseline])
        return min(names, key=lambda name: self.baselines[name].objective_value, default=None)

    @property
    def gain(self) -> float | None:
        """The share of its rival's total, or period, that the plan saves."""
        return None if self.rival is None else self.saving_over(self.rival)

    def saving_over(self, baseline: str) -> float:
        theirs = self.baselines[baseline].objective_value
        return 1 - self.objective_value / theirs if theirs else 0.0

    @property
    def gap(self) -> float:
        """The share of the total, or period, that a better placement might still save."""
        return 1 - self.lower_bound / self.objective_value if self.objective_value else 0.0

    @property
    def asked_for(self) -> list[str]:
        """The kinds of device that it uses on any phone, also in place of an NPU; the CPU last."""
        kinds = [self.kind_of(name) for name, count in self.partitions.items() if count]
        kinds += [kind for each in self.fleet for kind in (*each.accelerators, *each.without_npu)]
        return [*dict.fromkeys(kind for kind in kinds if kind != "CPU"), "CPU"]

    @property
    def platforms(self) -> list[str]:
        """Of its fleet."""
        return [*dict.fromkeys(member.platform for member in self.fleet)]

    def quantized_ports(self) -> list[tuple[str, Port]]:
        """Each with the word `input` or `output`."""
        sides = (s for e in self.signatures for s in (("input", e.inputs), ("output", e.outputs)))
        return [(side, port) for side, ports in sides for port in ports if port.scale is not None]

    def kind_of(self, device: str) -> str:
        return self.kinds.get(device, device)

    def exported_files(self) -> set[str]:
        files = [f.file for f in self.functions] + [v.file for v in self.constants + self.state]
        fixed = {PLAN_FILE, MODEL_FILE, RTMETA_FILE, HANDOFF_FILE} if self.exported else {PLAN_FILE}
        return fixed.union(filter(None, files))

    def to_json(self) -> str:
        return to_json(self)

    def save(self, path: PathLike) -> None:
        write_bytes(path, self.to_json().encode())

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        return load_json(cls, path, "plan", PLAN_FORMAT, MAX_PLAN_BYTES, _REMEDY)

"""What a deployed file says of itself, at the end of the model's description.

Apps and tools list a model's metadata records, so those stay as they are.
"""

import re
from typing import NamedTuple

from tac_opt.base import InputError
from tac_opt.schemas.precision import GpuPrecision

STAMP_FORMAT = 1
_ANY_FORMAT = re.compile(r" ?\[tac-opt (\d{1,9}) [^][]*\]\Z")
_IN_FLOAT32 = ", GPU in float32"
_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]\d+)?"
_FIELDS = re.compile(rf"((?:[NGC]PU,)*CPU) ({_NUMBER}(?:,{_NUMBER})*) (.*)\]", re.DOTALL)


class Stamp(NamedTuple):
    accelerators: list[str]
    totals: list[float]  # predicted, by entry point
    unit: str
    gpu_precision: GpuPrecision = "float16"


def stamped(description: str, stamp: Stamp) -> str:
    """A file for the CPU alone needs no stamp, unless other phones need its precision."""
    plain = _ANY_FORMAT.sub("", description)
    if len(stamp.accelerators) == 1 and stamp.gpu_precision == "float16":
        return plain
    totals, unit = ",".join(f"{t:.6g}" for t in stamp.totals), re.sub(r"[][]", "", stamp.unit)
    unit += _IN_FLOAT32 * (stamp.gpu_precision == "float32")
    return f"{plain} [tac-opt {STAMP_FORMAT} {','.join(stamp.accelerators)} {totals} {unit}]"


def read_stamp(description: str, label: str) -> Stamp:
    found = _ANY_FORMAT.search(description)
    if found and int(found[1]) != STAMP_FORMAT:
        raise InputError(f"{label}: deployed in format {found[1]}; upgrade tac-opt")
    if not (fields := found and _FIELDS.search(found[0])):
        return Stamp(["CPU"], [], "us")
    totals, unit = list(map(float, fields[2].split(","))), fields[3].removesuffix(_IN_FLOAT32)
    return Stamp(fields[1].split(","), totals, unit, "float16" if unit == fields[3] else "float32")

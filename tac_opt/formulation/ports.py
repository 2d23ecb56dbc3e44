"""`--io-type`: the model with quantized inputs and outputs, at their calibrated ranges."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tac_opt.base import Array, Clock, InputError, shorten
from tac_opt.model import Model, Tensor
from tac_opt.runtime.calibration import Calibration
from tac_opt.transforms.precision.narrow import FIXED_OUTPUT_OPS, covering, fixed_output
from tac_opt.transforms.precision.ports import Encoding, with_integer_ports


def quantize_ports(model: Model, calibration: Calibration, dtype: str, clock: Clock) -> Model:
    """Raises InputError if that makes no sense for the model."""
    entry = calibration.entry
    if len({each.subgraph for each in model.entries()}) > 1:
        raise InputError(
            "--io-type: the calibration data gives ranges for only one of the model's "
            f"signatures; add --signature {entry.key}"
        )
    if not any(map(_is_convertible, (*entry.inputs.values(), *entry.outputs.values()))):
        raise InputError("--io-type: the model has no float input or output; leave that out")
    ops = model.subgraphs[entry.subgraph].ops
    fixed = {op.outputs[0]: op.type for op in ops if op.type in FIXED_OUTPUT_OPS}

    def encodings(
        ports: Mapping[str, Tensor], rows: Sequence[Mapping[str, Array]]
    ) -> dict[str, Encoding]:
        found = {}
        for name, tensor in ((n, t) for n, t in ports.items() if _is_convertible(t)):
            span = _span(name, (row[name] for row in rows))
            kind = fixed.get(tensor)
            found[name] = Encoding(
                dtype, fixed_output(kind, dtype) if kind else covering(span, dtype)
            )
        return found

    clock.report("Measuring the outputs' ranges")
    with clock.paused():
        outputs = encodings(entry.outputs, calibration.expected(Clock()))
    return with_integer_ports(model, entry, encodings(entry.inputs, calibration.samples), outputs)


def _is_convertible(port: Tensor) -> bool:
    return port.dtype == "float32" and not (port.is_constant or port.is_variable)


def _span(name: str, arrays: Iterable[Array]) -> tuple[float, float]:
    ends = np.array([[array.min(initial=0), array.max(initial=0)] for array in arrays])
    if not np.isfinite(ends).all():
        raise InputError(
            f"--io-type: {shorten(name)!r} is NaN or infinite on the calibration data, "
            "which integers cannot hold; leave that out"
        )
    return (float(ends.min()), float(ends.max())) if ends.any() else (0, 1)

"""How one file can steer a device, and which ops the device's stock runtime claims.

To claim an op is less than to run it well: the runtime also claims ops that it then gets wrong, or
fails to compile. A file must keep those away from it too.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache

from tac_opt.hardwares.conditions import CHECKS, activations
from tac_opt.hardwares.conditions.registry import FAULTS
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.profile import read_rule_set
from tac_opt.hardwares.spec import DeviceSpec, Steering
from tac_opt.hardwares.support_rule import SupportRule
from tac_opt.model import COMPOSITE, Op

Claims = Callable[[Op], bool]

_BY_RULE_SET: dict[str, Steering] = {
    "gpu-accelerator": "gpu",
    "gpu-delegate": "gpu",
    "hexagon": "plugin",
    "ethos-u55": "vela",
}
_BY_NAME: dict[str, Steering] = {"GPU": "gpu", "NPU": "plugin"}
# The accelerator claims at least some ops that fail these checks, or that are of these kinds.
_DOUBTFUL_CHECKS = (
    "dense_weights gpu_dequantized_weights gpu_quantized_rows gpu_whole_window input_fits_weights "
    "last_axis_option no_empty_tensors some_computed_input"
).split()
_DOUBTFUL_KINDS = frozenset(
    "BITCAST BITWISE_XOR LSTM STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CBRT STABLEHLO_CLAMP "
    "STABLEHLO_REMAINDER STABLEHLO_SHIFT_LEFT MaxPoolingWithArgmax2D MaxUnpooling2D "
    "Resampler".split()
)
_READ_ANY_DATA = ("DEPTHWISE_CONV_2D", "FULLY_CONNECTED")  # it may claim them on a constant
_ODD_DTYPES = ("bfloat16", "int16", "uint16", "uint32")
_GPU_MAX_RANK = 4


def steered_devices(devices: Sequence[Hardware]) -> dict[Steering, int]:
    """LiteRT has one GPU and one NPU, and TFLite Micro has only an Ethos-U."""
    found: dict[Steering, int] = {}
    for number, device in enumerate(devices):
        spec = device.spec
        usual = _BY_RULE_SET.get(spec.rule_set.lower()) if spec.rule_set else None
        named = None if spec.rule_set else _BY_NAME.get(device.name)
        if (
            device is not device.host
            and (way := spec.steering or usual or named or "none") != "none"
        ):
            found.setdefault(way, number)
    return {"vela": found["vela"]} if "vela" in found else found


@lru_cache(maxsize=8)  # a new device compiles its rules again
def gpu_claims(device: Hardware) -> list[Claims]:
    """Views that may each be true: the accelerator's least, its most, and the profile's."""
    (stock, lenient), own = _stock_gpu(), unwary(device)

    def at_most(op: Op) -> bool:
        if any(len(tensor.shape) > _GPU_MAX_RANK for tensor in op.tensors):
            return False
        if op.type in (COMPOSITE, "CUSTOM") and op.kind.startswith(("odml.", "custom_call.")):
            return True
        has_odd_types = any(
            t.dtype in _ODD_DTYPES or (t.dtype in ("int8", "uint8") and not t.is_quantized)
            for t in activations(op)
        )
        data = op.operands[:1] if op.type in _READ_ANY_DATA else op.operands
        is_odd = has_odd_types or (len(op.operands) > 1 and all(t.is_constant for t in data))
        is_doubtful = op.kind in _DOUBTFUL_KINDS or (is_odd and stock.lists(op))
        return is_doubtful or _takes(lenient, op)

    return [lambda op: _takes(stock, op), at_most, lambda op: _takes(own, op)]


def unwary(device: Hardware) -> Hardware:
    """As its stock runtime sees it, which also takes the ops that it is known to get wrong."""
    claiming = [rule for rule in device.spec.rules if not rule.is_fault]
    return _ignoring(device.with_spec(rules=claiming), FAULTS)


def needs_separators(device: Hardware) -> bool:
    """Whether it is LiteRT's GPU accelerator, and its faults are to be avoided."""
    is_accelerator = (device.spec.rule_set or "").lower() == "gpu-accelerator"
    return is_accelerator and any(rule.is_fault for rule in device.spec.rules)


def npu_claims(device: Hardware) -> Claims:
    """Whether its compiler might take the op. Where that is in doubt, hiding it does no harm."""
    rule_set = device.spec.rule_set
    views = [device, *([_stock(rule_set.lower())] if rule_set else [])]
    lenient = [_ignoring(unwary(view), CHECKS, dynamic_shapes=True) for view in views]
    return lambda op: op.type == COMPOSITE or any(_takes(view, op) for view in lenient)


def _takes(device: Hardware, op: Op) -> bool:
    return device.refusal(device.as_computed(op)) is None


@cache
def _stock_gpu() -> tuple[Hardware, Hardware]:
    """As it surely claims ops, and as it may."""
    stock = unwary(_stock("gpu-accelerator"))
    return stock, _ignoring(stock, _DOUBTFUL_CHECKS)


@cache
def _stock(rule_set: str) -> Hardware:
    rules = [rule for rule in read_rule_set(rule_set).rules if rule.chips is None]
    return Hardware(rule_set, DeviceSpec(rule_set=rule_set, rules=rules), None)


def _ignoring(
    device: Hardware, checks: Iterable[str], dynamic_shapes: bool | None = None
) -> Hardware:
    lenient = SupportRule(skip_checks=[*checks], dynamic_shapes=dynamic_shapes)
    return device.with_spec(rules=[*device.spec.rules, lenient])

"""Writes fitted prices as a profile, with the source of every number."""

from dataclasses import dataclass, field

from benchmarks.phones.fitting import Prices
from benchmarks.phones.priors import Prior
from tac_opt.hardwares.spec import Rates

_HEADER = """\
# {description}, in microseconds. Every price is an estimate.
# `python -m benchmarks.phone_profiles` writes this file, and docs/results.md has its method.
#
# "fitted":  to the times that each device's heading names, from the prior in brackets. Priors of
#            rates give only their proportions. Times of whole networks say little of a rare op.
# "prior":   no fitted network has such an op, so the prior stands, scaled to the device's speed.
# "assumed": no published figure was found.
# "USC":     Li, Paolieri and Golubchik's times on older phones, in qed-usc/mobile-ml-benchmark.
format = 1
description = "{description}"
unit = "us"
default_devices = [{devices}]
"""
_SETTINGS = {
    "CPU": """\
threads = 1  # benchmark_model's default, with which the times were taken
narrows = ["int8"]
conversion_per_element = 0.0002  # assumed
""",
    "GPU": """\
rule_set = "gpu-accelerator"  # or "gpu-delegate", for the classic delegate
rewrites = [
  "LowerPackIntoConcatReshape", "SquaredDifference", "UnrollSplit", "UnrollSplitV", "SubToAdd",
  "EnsureBiasForConv2d", "PadSlice", "PadConcat", "FullyConnectedToConv",
  "SqueezeToReshape", "ExpandDimsToReshape", "UnrollUnpack", "StridedSliceToSlice",
  "FlattenGather", "GatherNdToGather", "BoolsAsFloats", "BroadcastToTile", "PadOperands",
  "BroadcastOperands", "TileMatmulBatches", "SwapMatmul", "PadPadding", "Relu0To1ToClamp",
  "UnrollAddN", "ArgMinToArgMax", "UnrollLogSoftmax", "UnrollL2Normalization", "UnrollCumsum",
  "PadToConcat", "CopyPaddedInput", "PadTopK", "AlongInnerAxis", "PadSoftmax", "KeepRows",
  "RepeatChannels", "CropTransposeConv", "FullyConnectedToMatmul", "UnrollSoftmax",
  "CopyRepeatedInput", "UnfuseActivation", "SpreadConstant", "SelectToSelectV2", "OneHotToSelect",
  "SingleConcatToReshape", "ReverseThenSlice", "PlainCumsum", "PowToMul", "UnrollPrelu",
  "ClampSoftmax", "ScaleSoftmax", "PlainPointwiseConv", "RowsAsBatch", "SplitWeights",
  "ConstantToRight", "MirrorPadToGather", "GuardLog",
  "WeightsToFloat16", "WeightsToFloat",
]
delegate_partitions = 1  # the accelerator keeps its largest group
refuses_dynamic_graphs = true  # the runtime's source
transfer_fixed = 20  # assumed
cut_cost = 250  # assumed: the S25 runs a split ShuffleNet 1.8 ms slower than its parts add up to
conversion_per_element = 0.0002  # assumed
""",
    "NPU": """\
rule_set = "hexagon"
chip = "{chip}"
dequantizes = false  # only an export widens the 8-bit ops that it lacks
rewrites = [
  "LowerPackIntoConcatReshape", "SquaredDifference", "SqueezeToReshape", "ExpandDimsToReshape",
  "UnrollUnpack", "StridedSliceToSlice",
  "FlattenGather", "GatherNdToGather", "BoolsAsFloats", "BroadcastToTile", "TileMatmulBatches",
  "FlattenBias", "UnrollAddN", "FullyConnectedToMatmul", "WeightsToFloat16", "WeightsToFloat",
  "UnrollSplit", "ReverseThenSlice", "CropTransposeConv", "SelectToSelectV2", "PlainCumsum",
  "UnfuseActivation", "RowsAsBatch", "BroadcastOperands", "CastThroughInt32", "CastToNotEqual",
  "PadInputChannels", "DropIdleBound", "GatherBlocks", "CopyBeforeReshape", "SpreadFactor",
  "CopyPaddedInput", "PadToConcat", "RepeatChannels", "SliceFromTheEnd", "UnrollSplitV",
  "AddToSub", "ClampStarts",
]
delegate_partitions = 1_000_000  # the compiler takes every op that it can
transfer_fixed = 2  # assumed
cut_cost = 25  # assumed
conversion_per_element = 0.00005  # assumed
""",
}
_GOOGLE = "Google's LiteRT 2.2.0 times, in google-ai-edge/litert-samples"
_QUALCOMM = "Qualcomm's times, in qai-hub-models 0.65.0"


@dataclass
class Device:
    name: str
    priors: dict[str, Prior]
    prices: Prices
    informed: set[str] = field(default_factory=set)  # the keys that some network used
    networks: int = 0
    median_error: float | None = None
    borrowed: tuple[float, int] | None = None  # its speed over the S25's, and of how many networks
    published: str = ""  # further lines of its table, each with its source


def profile_text(description: str, chip: str | None, devices: list[Device]) -> str:
    """The accelerators come first, in order of preference."""
    names = ", ".join(f'"{device.name}"' for device in devices)
    header = _HEADER.format(description=description, devices=names)
    return header + "".join(_table(device, chip) for device in devices)


def _table(device: Device, chip: str | None) -> str:
    def line(key: str, name: str = "") -> str:
        source = "the same kernels as convolution"
        if prior := device.priors.get(key):
            how = "fitted" if key in device.informed else "prior"
            source = f"{how} ({_number(prior.value)}: {prior.source})"
        return f"{name or key} = {_number(device.prices[key])}  # {source}\n"

    source = _QUALCOMM if device.name == "NPU" else _GOOGLE
    text = (
        "\n# The Galaxy S25's prices, scaled. Their error here is unknown."
        if device.borrowed
        else ""
    )
    text += f"\n# Fitted to {device.networks} networks: {source}.\n[devices.{device.name}]\n"
    text += _SETTINGS[device.name].format(chip=chip) + device.published
    if device.borrowed:
        speedup, count = device.borrowed
        how = f"the median of {count} networks that Qualcomm timed on both CPUs"
        text += f"speedup = {speedup:.2f}  # {how}\n"
    if "launch_cost" in device.prices:
        text += line("launch_cost")
        text += line("transfer", "upload_per_byte") + line("transfer", "download_per_byte")
    if "int8" in device.prices:
        text += line("int8", "type_speedup.int8") + line("int8", "type_speedup.uint8")
        int16 = device.prices["int8"] / 2 if device.name == "NPU" else 0.2
        text += f"type_speedup.int16 = {_number(int16)}  # assumed\n"
    if "hybrid" in device.prices:
        text += line("hybrid", "type_speedup.hybrid")
    if device.median_error is not None:
        text += f"median_error = {device.median_error:.2f}  # leaving one network out of the fit\n"
    text += f"\n[devices.{device.name}.rates]\n"
    text += "".join(line(key) for key in Rates.__struct_fields__ if key in device.prices)
    if device.name == "GPU":
        text += "channel_multiple = 4  # the delegate's guide: channels go in groups of four\n"
    return text


def _number(value: float) -> str:
    value = float(f"{value:.3g}")
    return f"{value:_.0f}" if value >= 1000 else f"{value:.8f}".rstrip("0").rstrip(".")

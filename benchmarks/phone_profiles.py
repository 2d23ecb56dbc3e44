"""Fits the profiles of current phones to published times, and prints every error.

Each error is that of a fit which saw no version of that network, as the product itself prices it.
With --unseen, the whole fit is also tried on the networks that `convert_networks.py` calls timed.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks.common import SHARED, print_table
from benchmarks.phones import priors
from benchmarks.phones.fitting import Observation, fit, predict
from benchmarks.phones.measurements import FLOAT, Timing, cpu_speedup, least_npu_time, timings
from benchmarks.phones.profile_text import Device, profile_text
from tac_opt.formulation.instance import Instance, formulate_as_stored
from tac_opt.formulation.request import make_request
from tac_opt.hardwares.pricing import work_of
from tac_opt.model import TYPE_NAMES
from tac_opt.placement import CPU, Score, score
from tac_opt.planner.prediction import delegate_sites


@dataclass(frozen=True)
class Phone:
    profile: str
    description: str
    google: str | None = None  # its name in each table
    qualcomm: str | None = None
    chip: str | None = None
    older_gpu: str | None = None  # USC's phone with a GPU of the same maker
    gpu_keys: str = ""  # lines of TOML, for figures that are published and not fitted


S25 = "Samsung Galaxy S25"
# The nearest Adreno with times in both precisions.
_ADRENO_FLOAT32 = "float32_slowdown = 1.7  # times on a Galaxy S26, in john-rocky/edge-compat\n"
PHONES = [
    Phone(
        "galaxy-s25",
        "A Samsung Galaxy S25",
        "Galaxy S25 Ultra",
        S25,
        "SM8750",
        "pixel4",
        _ADRENO_FLOAT32,
    ),
    Phone("pixel-9", "A Google Pixel 9 Pro", "Pixel 9 Pro", older_gpu="s10"),
    Phone("galaxy-s22", "A Snapdragon Galaxy S22", None, "Samsung Galaxy S22 5G", "SM8450"),
    Phone("galaxy-s24", "A Snapdragon Galaxy S24", None, "Samsung Galaxy S24", "SM8650"),
    Phone("galaxy-s26", "A Snapdragon Galaxy S26", None, "Samsung Galaxy S26", "SM8850"),
]


def as_run(
    phone: Phone, devices: list[Device], timing: Timing, **changes
) -> tuple[Instance, Score]:
    """The stock runtime with the timing's device. Qualcomm's own conversions ran whole."""
    overrides = {f"{timing.device}.{key}": value for key, value in changes.items()}
    if timing.device == "NPU":
        overrides["NPU.rule_set"] = None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.toml")
        path.write_text(profile_text(phone.description, phone.chip, devices))
        settings = {"devices": timing.device, "overrides": overrides, "rewrites": False}
        request = make_request(timing.model, timing.network, {"profile": path, **settings})
    instance = formulate_as_stored(request)
    sites = delegate_sites(instance, range(CPU + 1, len(request.devices)))
    return instance, score(instance.problem, sites)


def observe(phone: Phone, devices: list[Device], timing: Timing) -> Observation:
    """The price of a cut is left out: too few of the networks are split to inform it."""
    instance, placed = as_run(phone, devices, timing, cut_cost=0)
    device, demand = instance.devices[-1], Counter[tuple[str, str]]()
    for op, candidate in zip(
        instance.flow.ops, instance.candidates.chosen(placed.sites), strict=True
    ):
        if instance.devices[candidate.site.device] is device:
            op = device.as_computed(op)
            work = work_of(op, device.spec.rates.channel_multiple)
            demand[work.family, TYPE_NAMES[op.inference_type]] += work.operations
            demand["memory", ""] += work.traffic - work.weights
            demand["weights", ""] += work.weights
            demand["serial", ""] += work.depth
            demand["op_overhead", ""] += 1
    if placed.partitions:
        demand["launch_cost", ""] = sum(placed.partitions.values())
        unit_prices = {"upload_per_byte": 1, "download_per_byte": 1, "transfer_fixed": 0}
        unit_run = as_run(phone, devices, timing, cut_cost=0, **unit_prices)[1]
        demand["transfer", ""] = unit_run.parts["transfers"]
    explained = predict(devices[0].prices, Observation(timing.us, demand, 0))
    return Observation(timing.us, demand, max(0, placed.total - explained))


def fitted(phone: Phone, blank: Device, cpu: list[Device], data: list[Timing]) -> Device:
    """An accelerator is fitted beside a fitted `cpu`, which runs the ops that it refuses."""
    observations = [observe(phone, [blank, *cpu], timing) for timing in data]
    used = {key for each in observations for pair, n in each.demand.items() if n for key in pair}
    networks = len({timing.network for timing in data})
    return replace(blank, prices=fit(blank.priors, observations), informed=used, networks=networks)


def fit_phone(phone: Phone, tables: Path, data: list[Timing], cpu: Device | None) -> list[Device]:
    """The accelerators, then the CPU. A phone without CPU times scales the `cpu` of another."""

    def device(name: str, own_priors: dict[str, priors.Prior], *cpu: Device) -> Device:
        blank = Device(name, own_priors, {key: prior.value for key, prior in own_priors.items()})
        blank.prices.setdefault("matmul", blank.prices["convolution"])
        return fitted(phone, blank, [*cpu], [t for t in data if t.device == name])

    if phone.google:
        cpu = device("CPU", priors.cpu_priors(tables))
    else:
        cpu = replace(cpu, median_error=None, borrowed=cpu_speedup(tables, phone.qualcomm, S25))
    devices = [cpu]
    if phone.google:
        gpu = device("GPU", priors.gpu_priors(tables, phone.older_gpu), cpu)
        devices.insert(0, replace(gpu, published=phone.gpu_keys))
    if phone.qualcomm:
        least = least_npu_time(tables, phone.qualcomm)
        devices.insert(0, device("NPU", priors.npu_priors(least), cpu))
    return devices


def print_errors(columns: dict[str, dict[Timing, float]]) -> None:
    """Each column has the predicted microseconds of one device."""
    cells: dict[str, dict[str, str]] = {}
    for title, predicted in columns.items():
        for timing, us in predicted.items():
            name = timing.network + f", {timing.precision}" * (timing.precision != FLOAT)
            cells.setdefault(name, {})[title] = f"{us / timing.us - 1:+.0%}"
    rows = [[name, *(cells[name].get(title, "") for title in columns)] for name in sorted(cells)]
    medians = [f"**{median_error(predicted):.1%}**" for predicted in columns.values()]
    print_table(["Network", *columns], [*rows, ["**Median size**", *medians]])


def median_error(predicted: dict[Timing, float]) -> float:
    return median(abs(us / timing.us - 1) for timing, us in predicted.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, default=SHARED / "devices" / "phones")
    parser.add_argument("--networks", type=Path, default=SHARED / "networks")
    parser.add_argument("--unseen", type=Path, help="a folder of networks that are never fitted")
    parser.add_argument("--write", type=Path, help="a folder for the profiles")
    parser.add_argument("--phones", nargs="+", default=[phone.profile for phone in PHONES])
    arguments = parser.parse_args()

    left_out: dict[str, dict[Timing, float]] = {}
    unseen: dict[str, dict[Timing, float]] = {}
    s25_cpu = None
    for phone in PHONES:
        if phone.profile not in arguments.phones and s25_cpu:
            continue
        names = (phone.google, phone.qualcomm)
        data = timings(arguments.tables, arguments.networks, *names)
        devices = fit_phone(phone, arguments.tables, data, s25_cpu)
        s25_cpu = s25_cpu or devices[-1]
        titles = {d.name: f"{phone.profile.removeprefix('galaxy-')} {d.name}" for d in devices}
        for network in dict.fromkeys(timing.network for timing in data):
            others = [timing for timing in data if timing.network != network]
            blind = fit_phone(phone, arguments.tables, others, s25_cpu)
            for timing in (timing for timing in data if timing.network == network):
                column = left_out.setdefault(titles[timing.device], {})
                column[timing] = as_run(phone, blind, timing)[1].total
        for timing in (
            timings(arguments.tables, arguments.unseen, *names) if arguments.unseen else ()
        ):
            column = unseen.setdefault(titles[timing.device], {})
            column[timing] = as_run(phone, devices, timing)[1].total
        for device in (device for device in devices if not device.borrowed):
            device.median_error = median_error(left_out[titles[device.name]])
        if arguments.write:
            text = profile_text(phone.description, phone.chip, devices)
            (arguments.write / f"{phone.profile}.toml").write_text(text)
    print("Leaving one network out:\n")
    print_errors(left_out)
    if unseen:
        print("Networks that were never fitted:\n")
        print_errors(unseen)


if __name__ == "__main__":
    main()

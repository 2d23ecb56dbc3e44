"""Fits the profiles of current phones to published times, and prints every error.

Each error is that of a fit which saw no version of that network, as the product itself prices it.
With --unseen, the whole fit is also tried on the networks that `convert_networks.py` calls timed.
The phones that an app timed need --apps, the folder of models that `phones/apps.py` describes. For
those it also prints whether a plan picks the faster of the GPU and four threads.
"""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.common import SHARED, print_table
from benchmarks.phones.apps import app_rows, app_timings, network_of
from benchmarks.phones.catalogue import PHONES, Phone
from benchmarks.phones.choices import Choice, choices, print_choices
from benchmarks.phones.devices import as_run, fit_phone
from benchmarks.phones.measurements import FLOAT, Timing, timings
from benchmarks.phones.profile_text import Device, profile_text

Columns = dict[str, dict[Timing, float]]  # each has the predicted microseconds of one device


def title(phone: Phone, device: str, threads: int = 1, is_float32: bool = False) -> str:
    how = f", {threads} threads" * (threads > 1) + ", float32" * is_float32
    return f"{phone.profile.removeprefix('galaxy-')} {device}{how}"


def add_predictions(to: Columns, phone: Phone, devices: list[Device], data: list[Timing]) -> None:
    for timing in data:
        column = to.setdefault(title(phone, timing.device, timing.threads, timing.is_float32), {})
        column[timing] = as_run(phone, devices, timing)[1].total


def print_errors(heading: str, columns: Columns) -> None:
    if not columns:
        return
    cells: dict[str, dict[str, str]] = {}
    for name, predicted in columns.items():
        for timing, us in predicted.items():
            model = timing.path.name.split(".")[0]
            model += f", {timing.precision}" * (timing.precision != FLOAT)
            cells.setdefault(model, {})[name] = f"{us / timing.us - 1:+.0%}"
    rows = [[model, *(cells[model].get(name, "") for name in columns)] for model in sorted(cells)]
    medians = [f"**{median_error(predicted):.1%}**" for predicted in columns.values()]
    print(f"{heading}:\n")
    print_table(["Network", *columns], [*rows, ["**Median size**", *medians]])


def median_error(predicted: dict[Timing, float]) -> float:
    return median(abs(us / timing.us - 1) for timing, us in predicted.items())


def state_errors(phone: Phone, devices: list[Device], left_out: Columns) -> None:
    """The CPU's own is at the threads that a plan assumes."""
    for device in (device for device in devices if not device.borrowed):
        threads = phone.threads if device.name == "CPU" else 1
        device.median_error = median_error(left_out[title(phone, device.name, threads)])
        if device.threading and threads > 1:
            device.threading.median_error = median_error(left_out[title(phone, device.name)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, default=SHARED / "devices" / "phones")
    parser.add_argument("--networks", type=Path, default=SHARED / "networks")
    parser.add_argument("--apps", type=Path, help="a folder of the models that an app timed")
    parser.add_argument("--unseen", type=Path, help="a folder of networks that are never fitted")
    parser.add_argument("--write", type=Path, help="a folder for the profiles")
    parser.add_argument("--phones", nargs="+", default=[phone.profile for phone in PHONES])
    arguments = parser.parse_args()

    tables, fits = arguments.tables, dict[str, list[Device]]()
    wanted = {*arguments.phones, *(p.like for p in PHONES if p.profile in arguments.phones)}
    left_out, apps_left_out, unseen = Columns(), Columns(), Columns()
    chosen: dict[str, list[Choice]] = {}
    for phone in (phone for phone in PHONES if phone.profile in wanted):
        if (phone.app and not arguments.apps) or (phone.like and phone.like not in fits):
            print(f"{phone.profile} is left out: it needs --apps.\n")
            continue
        names, like = (phone.google, phone.qualcomm), fits.get(phone.like, [])
        data = timings(tables, arguments.networks, *names)
        data += app_timings(tables, arguments.apps, phone.app) if phone.app else []
        devices = fits[phone.profile] = fit_phone(phone, tables, data, like)
        errors = apps_left_out if phone.app else left_out
        for network in dict.fromkeys(timing.network for timing in data):
            blind = fit_phone(phone, tables, [t for t in data if t.network != network], like)
            add_predictions(errors, phone, blind, [t for t in data if t.network == network])
            if phone.app:
                own = [r for r in app_rows(tables, phone.app) if network_of(r["model"]) == network]
                chosen.setdefault(phone.profile, []).extend(
                    choices(phone, blind, own, arguments.apps)
                )
        if arguments.unseen:
            add_predictions(unseen, phone, devices, timings(tables, arguments.unseen, *names))
        state_errors(phone, devices, errors)
        if arguments.write:
            (arguments.write / f"{phone.profile}.toml").write_text(profile_text(phone, devices))
    print_errors("Leaving one network out", left_out)
    print_errors("Networks that were never fitted", unseen)
    print_errors("Leaving one of the app's models out", apps_left_out)
    for profile, own_choices in chosen.items():
        print(f"What a plan for {profile} picks, with that model left out of the fit:\n")
        print_choices(own_choices)


if __name__ == "__main__":
    main()

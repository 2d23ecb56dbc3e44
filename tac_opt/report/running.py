"""The reports of `tac-opt run` and `tac-opt verify`."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tac_opt.base import amount, plural, shorten
from tac_opt.checking.tally import Check, DeviceVerification, Verification
from tac_opt.report.style import plain, table, unit_name
from tac_opt.report.tuning import describe_emulation, not_checked
from tac_opt.runtime.timing import StreamTime, TimedRun

_SHOWN_CHECKS = 12


def print_run(run: TimedRun, console: Console) -> None:
    """Prints each function's predicted and measured time, and the outputs' shapes."""
    rows = table("function", "ran on", f">predicted, {unit_name(run.unit)}", ">measured, µs")
    for function in run.functions:
        device = function.device + (" (fallback)" if function.fallback else "")
        times = _times(function.predicted, function.measured_us)
        rows.add_row(plain(function.name), plain(device), *times)
    predicted = sum(function.predicted for function in run.functions)
    measured = sum(function.measured_us for function in run.functions)
    rows.add_row("total", "", *_times(predicted, measured), style="bold")
    console.print(rows)
    if run.stream is not None:
        console.print(plain(_describe_stream(run.stream), "bold"))
    for name, value in run.outputs.items():
        console.print(plain(f"output {shorten(name)}: {value.dtype}{list(value.shape)}"))


def _times(predicted: float, measured: float) -> tuple[str, str]:
    return amount(predicted) if predicted else "", amount(measured)


def _describe_stream(stream: StreamTime) -> str:
    measured, predicted = stream.inputs_per_second, stream.predicted_inputs_per_second
    text = f"A stream of {stream.inputs:,}: {amount(measured)} inputs a second"
    if predicted is None:
        return text
    return f"{text}, against {amount(predicted)} predicted ({measured / predicted - 1:+.0%})"


def print_verification(result: Verification, console: Console) -> None:
    """Prints the errors against their tolerances, and the verdict."""
    console.print(_checks("output", result.outputs, shows_all=True))
    if any(check.tolerance is None for check in result.outputs):
        console.print("Types or forms changed, so the functions are judged, not the outputs.")
    parts = _checks("on the original's tensors", result.functions + result.whole)
    console.print(*(["", parts] if parts.row_count else []), "", sep="\n")
    if result.end_to_end:
        console.print(_checks("end to end, as the input runs", result.end_to_end), "", sep="\n")
    notes, devices = list(result.notes), result.on_devices
    if devices is not None:
        if compared := [check for check in devices.outputs if check.compared or check.skipped]:
            is_emulated = devices.npu_emulation and "GPU" not in devices.accelerators
            where = "the emulated NPU" if is_emulated else devices.target
            console.print(_checks(f"output on {where}", compared, shows_all=True))
            for check in compared:
                if check.agreement:
                    console.print(plain(f"{shorten(check.name, 40)}: {check.agreement.describe()}"))
            console.print()
        if devices.npu_emulation:
            notes.append("The NPU's ops ran in an emulation, in float16; a real chip may differ.")
        notes += [describe_emulation(devices.target, devices.checked)] * devices.float16_emulated
    for note in notes:
        console.print(plain(note))
    verdict, cause = _verdict(result)
    style = "bold green" if result.fault is None else "bold red"
    console.print(Text.assemble((verdict, style), plain(cause)))


def _verdict(result: Verification) -> tuple[str, str]:
    """A word or two, and the rest of the sentence."""
    fault, devices = result.fault, result.on_devices
    if fault is None:
        return "Verified", _scope(devices)
    if devices is not None and fault in devices.outputs:
        remedy = "`tac-opt tune` finds the ops at fault"
        if devices.npu_emulation:
            remedy = "`tac-opt solve --deploy` plans around what fails on its --inputs"
        return "Mismatch", f" on {_devices(devices)}: {devices.problem}. {remedy}."
    if fault in result.end_to_end:
        return "Mismatch", (
            f": narrowing leaves {shorten(fault.name)!r} off by {fault.error:.3g}. Solve with a "
            "lower --max-error; or, if these inputs are unlike real ones, pass --inputs."
        )
    if not fault.differs:
        where = f" at {shorten(fault.tensor)!r}" if fault.tensor else ""
        cause = f"{shorten(fault.name)} gave {fault.uncompared}{where}, so nothing was compared"
        remedy = "pass --inputs or a --signature for which the model gives numbers"
        return "Not verified", f": {cause}; {remedy}."
    cause = f"{fault.name} is off by {_size(fault.error, fault)} at {shorten(fault.tensor)!r}"
    return "Mismatch", f": {cause}."


def _scope(devices: DeviceVerification | None) -> str:
    matches = ": the plan matches the model, on the CPU"
    if devices is None:
        return f"{matches} only. --on-devices checks accelerators too."
    where = _devices(devices)
    if not devices.checked:
        return f" on the CPU only. The plan runs on {where}. {not_checked(devices.target)}"
    return f"{matches} and on {where}."


def _devices(devices: DeviceVerification) -> str:
    emulated = ["NPU"] if devices.npu_emulation else []
    names = [name for name in devices.accelerators if name not in ("CPU", *emulated)]
    precision = f", in {devices.gpu_precision}" * ("GPU" in names)
    real = f"the {' and '.join(names or ['CPU'])} of {devices.target}{precision}"
    if not emulated:
        return real
    return f"the NPU, in {devices.npu_emulation}" + f", and {real}" * bool(names)


def _checks(header: str, checks: list[Check], shows_all: bool = False) -> Table:
    rows = table(header, ">largest error", ">tolerance", "")
    worst = sorted(checks, key=lambda check: (check.ok, -check.error))[:_SHOWN_CHECKS]
    for check in checks if shows_all else filter(worst.__contains__, checks):
        tolerance = "" if check.tolerance is None else _size(check.tolerance, check)
        verdict = plain("FAIL", "bold red") if not check.ok else "ok" if tolerance else ""
        is_known = check.differs or not check.uncompared
        error = _size(check.error, check) if is_known else "not compared"
        rows.add_row(plain(shorten(check.name, 40)), error, tolerance, verdict)
    if hidden := len(checks) - rows.row_count:
        rows.add_row(plain(f"and {plural(hidden, 'smaller error')}", "dim"))
    return rows


def _size(value: float, check: Check) -> str:
    return f"{value:.3g}" + (f" {check.unit}" if check.unit.startswith("steps") else "")

"""The backends, and which of them answers for a device."""

from collections.abc import Sequence

from tac_opt.backends.backend import Backend, MarkKind
from tac_opt.backends.compiler import Toolchain
from tac_opt.backends.ethos_u.backend import EthosU
from tac_opt.backends.gpu.backend import Gpu
from tac_opt.backends.qualcomm.backend import Hexagon
from tac_opt.backends.runtimes import MICRO
from tac_opt.base import InputError, suggest
from tac_opt.hardwares.hardware import Hardware
from tac_opt.schemas.costs import DeviceCosts

NO_BACKEND = Backend()
BACKENDS: dict[str, Backend] = {}  # in the order in which they mark a file


def register(backend: Backend) -> None:
    """Lets a profile's `steering`, and the backend's rule sets, lead to it."""
    BACKENDS[backend.name] = backend


for _backend in (Gpu(), Hexagon(), EthosU()):
    register(_backend)


def backend_of_rules(device: Hardware) -> Backend:
    """The one whose rule set the device has, however a file steers it."""
    return next((b for b in BACKENDS.values() if device.rule_set in b.rule_sets), NO_BACKEND)


def backend_of(device: Hardware) -> Backend:
    """The one through which a file steers the device."""
    if name := device.spec.steering:
        known = {NO_BACKEND.name: NO_BACKEND, **BACKENDS}
        if name not in known:
            raise InputError(
                f"{device.kind}.steering: there is no {name!r}; {suggest(name, known)}"
            )
        return known[name]
    if device.rule_set:
        return backend_of_rules(device)
    return next((b for b in BACKENDS.values() if b.default_device == device.name), NO_BACKEND)


def steered_devices(devices: Sequence[Hardware]) -> dict[int, Backend]:
    """The accelerators that one file can use, by number. LiteRT has one GPU and one NPU, and an
    accelerator of TFLite Micro has no other beside it."""
    found = {n: backend_of(d) for n, d in enumerate(devices) if d is not d.host}
    found = {n: backend for n, backend in found.items() if backend is not NO_BACKEND}
    found = {n: backend for n, backend in found.items() if MICRO in backend.runtimes} or found
    firsts = {backend.accelerator: n for n, backend in reversed(found.items())}
    return {n: backend for n, backend in found.items() if n in firsts.values()}


def mark_kinds() -> dict[str, MarkKind]:
    return {name: kind for b in BACKENDS.values() for name, kind in b.mark_kinds.items()}


def toolchains() -> dict[str, Toolchain]:
    return {b.toolchain.name: b.toolchain for b in BACKENDS.values() if b.toolchain}


def toolchain_behind(costs: DeviceCosts) -> Toolchain | None:
    """Whose answers a device's costs are, if no clock took them."""
    return next((t for t in toolchains().values() if costs.source.startswith(t.maker)), None)

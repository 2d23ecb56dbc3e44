"""Classes that other packages offer through entry points."""

from typing import Any

from tac_opt.errors import InputError

HARDWARES = "tac_opt.hardwares"


def installed(group: str) -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return {entry.name: entry for entry in entry_points(group=group)}


def load_plugin(group: str, name: str, base: type, where: str) -> Any:
    entries = {key.upper(): entry for key, entry in installed(group).items()}
    if name.upper() not in entries:
        raise InputError(
            f"{where}: no package offers {name!r} under the entry point group {group}; install it"
        )
    try:
        loaded = entries[name.upper()].load()
    except Exception as error:
        raise InputError(f"{where}: the plug-in {name!r} fails to load: {error!r}") from error
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise InputError(f"{where}: the plug-in {name!r} must subclass tac_opt.{base.__name__}")
    return loaded

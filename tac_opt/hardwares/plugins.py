"""Classes that other packages offer through entry points."""

from typing import Any, cast

from tac_opt.base import InputError, suggest
from tac_opt.transforms.rewrite import Rewrite
from tac_opt.transforms.rewrites import BUILT_IN
from tac_opt.transforms.substitutes import SUBSTITUTES

HARDWARES = "tac_opt.hardwares"
REWRITES = "tac_opt.rewrites"


def installed(group: str) -> dict[str, Any]:
    """The entry points of a group, by name."""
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


def find_rewrite(name: str, where: str = "rewrites") -> type[Rewrite]:
    if spelled := SUBSTITUTES.get(name) or BUILT_IN.get(name):  # as every built-in profile does
        return spelled
    built_in = {key.upper(): rewrite for key, rewrite in (BUILT_IN | SUBSTITUTES).items()}
    if name.upper() in built_in:
        return built_in[name.upper()]
    plugins = installed(REWRITES)
    if name.upper() not in map(str.upper, plugins):
        remedy = suggest(name, [*BUILT_IN, *plugins])
        raise InputError(f"{where}: no rewrite is called {name!r}; {remedy}")
    return cast(type[Rewrite], load_plugin(REWRITES, name, Rewrite, where))

"""Every name that programs can rely on, as lines of text.

At a release: python -m tests.released.names > tests/released/names.txt
"""

import inspect

import msgspec.inspect

import tac_opt
from tac_opt.cli import cli
from tac_opt.hardwares.spec import DeviceSpec
from tac_opt.schemas.costs import Costs
from tac_opt.schemas.difference import Difference
from tac_opt.schemas.settings import TuneSettings


def flags(command, path="tac-opt"):
    yield from (f"{path} {flag}" for parameter in command.params for flag in parameter.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def fields(kind, path):
    for field in getattr(kind, "fields", ()):
        yield f"{path}.{field.encode_name}"
        yield from fields(field.type, f"{path}.{field.encode_name}")
    inner = [getattr(kind, key, None) for key in ("item_type", "value_type")]
    for own in filter(None, [*inner, *getattr(kind, "types", ())]):
        yield from fields(own, path)


def arguments():
    public = {name: getattr(tac_opt, name) for name in tac_opt.__all__}
    public |= {
        f"Runner.{n}": getattr(tac_opt.Runner, n) for n in ("__init__", "register", "stream")
    }
    for name, own in public.items():
        yield name
        if inspect.isfunction(own):
            yield from (f"{name}({parameter})" for parameter in inspect.signature(own).parameters)
    yield from (f"setting {key}" for key in TuneSettings.__annotations__)


def names():
    documents = {"plan": tac_opt.Plan, "diff": Difference, "costs": Costs, "device": DeviceSpec}
    in_files = (fields(msgspec.inspect.type_info(kind), name) for name, kind in documents.items())
    return {*flags(cli), *arguments()}.union(*in_files)


if __name__ == "__main__":
    print(*sorted(names()), sep="\n")

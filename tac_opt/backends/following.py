"""tmp"""

from collections import Counter

from tac_opt.backends.compiler import Compiler
from tac_opt.base import first_few, plural, shorten
from tac_opt.base.errors import MismatchError


def check_division(
    compiler: Compiler, stays: list[str], left: list[str], planned: int, partitions: int
) -> None:
    """`stays` and `left` name the ops outside the NPU, by the plan and by the compiler."""
    differences = {
        "refuses": Counter(left) - Counter(stays),
        "takes or drops": Counter(stays) - Counter(left),
    }
    faults = []
    for verb, names in differences.items():
        if listed := [repr(shorten(name)) for name in names]:
            faults.append(f"it {verb} {plural(names.total(), 'op')} ({first_few(listed, 3)})")
    if partitions != planned:
        faults.append(f"it makes {plural(partitions, 'partition')}, not {planned}")
    if faults:
        raise MismatchError(f"{compiler.name} does not follow the plan: {', and '.join(faults)}")

"""The Hexagon NPU's side of the `Backend` interface."""

from collections.abc import Iterator

from tac_opt.backends.backend import Backend, MarkKind, Slot, StockTool
from tac_opt.backends.compiler import Dialog, Toolchain
from tac_opt.backends.marked_file import Marking
from tac_opt.backends.qualcomm import installation
from tac_opt.backends.qualcomm.compiler import DEFAULT_CHIP, Qualcomm
from tac_opt.backends.qualcomm.marks import hide_from_plugin, npu_claims, with_one_idle
from tac_opt.backends.runtimes import COMPILED_MODEL
from tac_opt.base.isolation import NativeError
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import COMPOSITE, Model, Op
from tac_opt.placement import Budget, Limit

RULE_SET = "hexagon"
_CHECK_SECONDS = 60
_LICENCE = """\
Qualcomm's compiler is not part of tac-opt. Its libraries come from Qualcomm's own package
{project} {release}, under Qualcomm's AI Stack License. In short, and in tac-opt's words:

  - You may use them to develop your applications, and for benchmarking.
  - You may not distribute them on their own, or reverse engineer them.
  - Some uses are forbidden, such as social scoring and predictive policing.
  - Downloading or using them binds you to the full text, which comes with them.

The download is 120 MB, and as much stays in {folder}.
"""


class QualcommToolchain(Toolchain):
    name, maker = "qualcomm", "Qualcomm"

    def compiles_for(self, device: Hardware) -> bool:
        return device.rule_set == RULE_SET

    def compiler(self, chip: str | None, seconds: float, flag: str, **options: float) -> Qualcomm:
        return Qualcomm(installation.installed_toolchain(), chip or DEFAULT_CHIP, seconds)

    def state(self) -> str:
        if (cached := installation.cached_toolchain()).is_complete:
            return f"installed: {cached.describe()}, in {cached.folder}"
        return f"not installed: {installation.HOW_TO_INSTALL}"

    def install(self, dialog: Dialog, sdk: str | None) -> None:
        installation.require_platform()
        cached = installation.cached_toolchain()
        libraries = None if sdk is None else installation.sdk_libraries(sdk)
        if libraries is None and cached.is_complete and not cached.libraries.is_symlink():
            try:
                Qualcomm(cached, DEFAULT_CHIP, _CHECK_SECONDS).check()
            except NativeError as error:
                dialog.warn(f"{error}; installing it again")
            else:
                dialog.say(f"Already installed: {cached.describe()}, in {cached.folder}")
                return
        with installation.installation() as new:
            if libraries is None:
                for line in _LICENCE.split("\n"):
                    dialog.say(line.format(**installation.QNN._asdict(), folder=cached.folder))
                dialog.accept(new.licence_text)
            with dialog.steps() as progress:
                new.unpack(libraries, progress)
                progress("Trying the compiler", 0, 1)
                Qualcomm(new.staged, DEFAULT_CHIP, _CHECK_SECONDS).check()
            new.finish()
        dialog.say(f"Installed {cached.describe()} in {cached.folder}")
        if libraries is None:
            dialog.say(f"The licence is {cached.licence}")
        dialog.say("Ask it about a model with: tac-opt measure MODEL --qualcomm -o costs.json")


_CALL = "cpu_call"


class _StockPlugin(StockTool):
    def takes_composite(self, op: Op) -> bool:
        return True  # whole, or inlined


class Hexagon(Backend):
    name = "plugin"
    accelerator = default_device = "NPU"
    runtimes = (COMPILED_MODEL,)
    rule_sets = (RULE_SET,)
    mark_kinds = {_CALL: MarkKind("odml.cpu_call", adds_subgraph=True, is_free=True)}
    toolchain = QualcommToolchain()
    stock = _StockPlugin()

    def unseen_subgraphs(self, model: Model) -> list[int]:
        return _bodies([op for _, op in model.all_ops()])

    def limits(self, slot: Slot) -> Iterator[Limit]:
        if _CALL in slot.mark_kinds:
            return
        claims, ops = npu_claims(slot.device), slot.flow.ops
        used = [(op, site) for op in range(len(ops)) for site in slot.sites]
        kept = [(n, site) for n, op in enumerate(ops) if claims(op) for site in slot.other_sites]
        rule = f"with no odml.cpu_call, the {slot.device.name} takes all ops that it can"
        yield Budget(f"the rule that, {rule}", slot.number, 1, [(1, used), (1, kept)])

    def mark(self, file: Marking, device: Hardware) -> bool:
        file.stages, may_call = with_one_idle(file.stages), _CALL in file.kinds
        unseen = _bodies([op for graph in file.graphs for op in graph.ops])
        for number in sorted({*range(len(file.stages))}.difference(unseen)):
            hidden = hide_from_plugin(device, file.stages[number], number, file.graphs, may_call)
            if hidden.marks and not may_call:
                return False
            file.stages[number], file.written[number] = hidden.inlined, hidden.written
            file.marks += hidden.marks
        return True


def _bodies(ops: list[Op]) -> list[int]:
    """The subgraphs of composites, into which a plug-in never looks."""
    return sorted({n for op in ops if op.type == COMPOSITE for n in op.called_subgraphs})

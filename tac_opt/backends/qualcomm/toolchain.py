"""Installs Qualcomm's compiler, and opens it for a chip."""

from tac_opt.backends.compiler import Dialog, Toolchain
from tac_opt.backends.qualcomm import installation
from tac_opt.backends.qualcomm.compiler import DEFAULT_CHIP, Qualcomm
from tac_opt.base.isolation import NativeError
from tac_opt.hardwares.hardware import Hardware

_CHECK_SECONDS = 60
_LICENCE = """\
Qualcomm's compiler is not part of tac-opt. Its libraries come from Qualcomm's own package
{project} {release}, under Qualcomm's AI Stack License. In short, and in tac-opt's words:

  - You may use them to develop your applications, and for benchmarking.
  - You may not distribute them on their own, or reverse engineer them.
  - Some uses are forbidden, such as social scoring and predictive policing.
  - Downloading or using them binds you to the full text, which comes with them.

The download is 150 MB, and 160 MB stay in {folder}.
"""


class QualcommToolchain(Toolchain):
    name, maker = "qualcomm", "Qualcomm"

    def compiles_for(self, device: Hardware) -> bool:
        return device.rule_set == "hexagon"

    def compiler(self, chip: str | None, seconds: float, flag: str, **options: float) -> Qualcomm:
        return Qualcomm(installation.installed_toolchain(), chip or DEFAULT_CHIP, seconds)

    def state(self) -> str:
        if (cached := installation.cached_toolchain()).is_complete:
            lack = f"; it lacks {installation.EMULATOR_PARTS}: {installation.HOW_TO_INSTALL}"
            return f"installed: {cached.describe()}, in {cached.folder}" + lack * (
                not cached.can_emulate
            )
        return f"not installed: {installation.HOW_TO_INSTALL}"

    def install(self, dialog: Dialog, sdk: str | None) -> None:
        installation.require_platform()
        cached = installation.cached_toolchain()
        libraries = None if sdk is None else installation.sdk_libraries(sdk)
        if libraries is None and cached.is_complete and cached.can_emulate:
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

"""Installs Qualcomm's compiler into the user's cache, and finds it there.

The compiler is a program and a plug-in from LiteRT, over Qualcomm's own libraries. Later LiteRT
releases need a library that only Qualcomm's whole SDK has, so it has a release of its own. The
emulator is one of those libraries, which ONNX Runtime drives through Qualcomm's provider.
"""

import io
import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tac_opt.base import InputError, PathLike, reporting
from tac_opt.base.clock import Progress
from tac_opt.base.processes import child_process

HOW_TO_INSTALL = "tac-opt toolchain install qualcomm"
EMULATOR_PARTS = "ONNX Runtime and its QNN provider, which run the NPU's emulation"
_LICENCE = "onnxruntime_qnn/Qualcomm_LICENSE.pdf"
_LIBRARY = "libQnnHtp.so"
_PROVIDER = "libonnxruntime_providers_qnn.so"


class Wheel(NamedTuple):
    project: str
    release: str
    sha256: str
    members: str  # a pattern for the files that are kept


# Only native files are kept, so one build of each wheel serves every Python.
_PLATFORM = ["--python-version=3.11"]
_PLATFORM += [f"--platform=manylinux_2_{minor}_x86_64" for minor in (27, 28, 35)]
LITERT = Wheel(
    "ai-edge-litert",
    "2.2.0",
    "0171f556fffa335281acd7d468de999fd4de32f6bf1a5f14e680676591cef764",
    r"ai_edge_litert/(tools/apply_plugin_main|vendors/qualcomm/compiler/.+\.so)",
)
QNN = Wheel(
    "onnxruntime-qnn",
    "2.7.0",
    "c56c01562b8534fe8980cfea4601408d950c065f8251fb862ce82101c52c9849",
    rf"onnxruntime_qnn(/libQnn(Htp|Ir|Saver|System)\.so|/{_PROVIDER}|/.+\.(pdf|txt|md)|\.libs/.+)",
)
ONNX_RUNTIME = Wheel(
    "onnxruntime",
    "1.32.0",
    "5a34fc4dfeb5a7b4a74c95dcba1e773d722abda720b474edf1b0c419dc6d163d",
    r"onnxruntime/(capi/libonnxruntime.+|LICENSE|[^/]+\.(txt|md))",
)


@dataclass(frozen=True)
class CompilerFolder:
    """A folder that holds the compiler."""

    folder: Path

    @property
    def program(self) -> Path:
        return self.folder / "ai_edge_litert/tools/apply_plugin_main"

    @property
    def plugins(self) -> Path:
        return self.folder / "ai_edge_litert/vendors/qualcomm/compiler"

    @property
    def libraries(self) -> Path:
        """A link, if they are those of the user's own SDK."""
        return self.folder / "onnxruntime_qnn"

    @property
    def backend(self) -> Path:
        return self.libraries / _LIBRARY

    @property
    def provider(self) -> Path:
        return self.libraries / _PROVIDER

    @property
    def onnx_runtime(self) -> Path:
        return self.folder / f"onnxruntime/capi/libonnxruntime.so.{ONNX_RUNTIME.release}"

    @property
    def can_emulate(self) -> bool:
        return self.provider.is_file() and self.onnx_runtime.is_file()

    @property
    def licence(self) -> Path:
        return self.folder / _LICENCE

    @property
    def is_complete(self) -> bool:
        return self.program.is_file() and self.backend.is_file()

    def describe(self) -> str:
        is_linked = self.libraries.is_symlink()
        libraries = "your own SDK" if is_linked else f"{QNN.project} {QNN.release}"
        return f"LiteRT {LITERT.release} with {libraries}"


def cached_toolchain() -> CompilerFolder:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return CompilerFolder(Path(cache, "tac-opt", "qualcomm").absolute())


def installed_toolchain() -> CompilerFolder:
    toolchain = cached_toolchain()
    if toolchain.is_complete:
        return toolchain
    require_platform()
    folder = toolchain.folder
    state = f"in {folder} lacks files" if folder.exists() else "is not installed"
    raise InputError(f"Qualcomm's compiler {state}; run: {HOW_TO_INSTALL}")


def require_platform() -> None:
    if (here := (platform.system(), platform.machine())) != ("Linux", "x86_64"):
        raise InputError(
            f"Qualcomm's compiler runs only on x86-64 Linux, and this is {' '.join(here)}; "
            "measure on such a machine and copy the cost file, or rely on the built-in rules"
        )


def sdk_libraries(sdk: PathLike) -> Path:
    """The folder of x86-64 libraries, given that or the root of Qualcomm's SDK or wheel."""
    for inside in ("", "lib/x86_64-linux-clang", "onnxruntime_qnn"):
        if os.path.isfile(Path(sdk, inside, _LIBRARY)):  # noqa: PTH113 (never raises)
            return Path(sdk, inside).resolve()
    raise InputError(
        f"--sdk {sdk}: holds no lib/x86_64-linux-clang/{_LIBRARY}; "
        "name the root of the Qualcomm AI Runtime SDK"
    )


class Installation:
    """A toolchain in the making, in a scratch folder. Only `finish` touches an installed one."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self.staged = CompilerFolder(scratch / "new")
        self._downloads: dict[Wheel, Path] = {}

    def licence_text(self, progress: Progress) -> str:
        from pypdf import PdfReader

        with zipfile.ZipFile(self._download(QNN, progress)) as wheel:
            pages = PdfReader(io.BytesIO(wheel.read(_LICENCE))).pages
        return "\n".join(page.extract_text() for page in pages)

    def unpack(self, libraries: Path | None, progress: Progress) -> None:
        """With the user's own `libraries`, nothing of Qualcomm's is downloaded."""
        for wheel in [LITERT] if libraries else [QNN, LITERT, ONNX_RUNTIME]:
            with zipfile.ZipFile(self._download(wheel, progress)) as archive:
                names = [name for name in archive.namelist() if re.fullmatch(wheel.members, name)]
                for done, name in enumerate(names):
                    progress(f"Unpacking {wheel.project}", done, len(names))
                    archive.extract(name, self.staged.folder)
        self.staged.program.chmod(0o755)
        if libraries:
            self.staged.libraries.symlink_to(libraries)

    def finish(self) -> None:
        if (home := cached_toolchain().folder).exists():
            home.rename(self._scratch / "old")
        self.staged.folder.rename(home)

    def _download(self, wheel: Wheel, progress: Progress) -> Path:
        if wheel not in self._downloads:
            self._downloads[wheel] = _pip_download(wheel, self._scratch / wheel.project, progress)
        return self._downloads[wheel]


@contextmanager
def installation() -> Iterator[Installation]:
    """Whatever is not finished leaves nothing behind."""
    cache = cached_toolchain().folder.parent
    with reporting(cache, "write"):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=cache) as scratch:
            yield Installation(Path(scratch))


def _pip_download(wheel: Wheel, folder: Path, progress: Progress) -> Path:
    """pip knows the user's package index, proxy and certificates, and checks the hash."""
    folder.mkdir()
    wanted, doing = folder / "requirements.txt", f"Downloading {wheel.project} {wheel.release}"
    wanted.write_text(f"{wheel.project}=={wheel.release} --hash=sha256:{wheel.sha256}\n")
    command = [sys.executable, "-m", "pip", "download", "-r", str(wanted), "--dest", str(folder)]
    command += ["--no-deps", "--only-binary=:all:", *_PLATFORM, "--progress-bar=raw"]
    command += ["--no-input", "--no-cache-dir", "--disable-pip-version-check"]
    progress(doing, 0, 1)
    lines = []
    with child_process(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as child:
        for line in child.stdout or ():
            if counts := re.fullmatch(r"Progress (\d+) of (\d+)\s*", line):
                progress(doing, int(counts[1]), int(counts[2]))
            elif line.strip():
                lines.append(line.strip())
        child.wait()
    if child.returncode:
        errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
        cause = (errors or lines or ["no message"])[-1]
        raise InputError(
            f"pip cannot download {wheel.project} {wheel.release}: {cause}; "
            "check the network and pip's settings"
        )
    return next(folder.glob("*.whl"))

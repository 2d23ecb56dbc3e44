"""The programs that a phone needs, and `tac-opt setup-phone`, which puts them there."""

from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tac_opt.base import InputError, PathLike, reporting
from tac_opt.base.errors import TargetError
from tac_opt.runtime.targets.adb import HOME, Phone

BENCHMARK = "benchmark_model"  # LiteRT's, which times CompiledModel
RUN_MODEL = "run_model"  # which returns its outputs; nobody publishes a build
CLASSIC_BENCHMARK = "tflite_benchmark_model"  # which times the Interpreter, and returns its outputs
GPU_ACCELERATOR = "libLiteRtClGlAccelerator.so"

_LITERT = "https://storage.googleapis.com/litert/binaries/latest"
_TFLITE = (
    "https://storage.googleapis.com/tensorflow-nightly-public/prod/tensorflow/release/lite/tools/"
    "nightly/latest"
)
# By the phone's ABI.
DOWNLOADS = {
    "arm64-v8a": {
        BENCHMARK: f"{_LITERT}/android_arm64/{BENCHMARK}",
        GPU_ACCELERATOR: f"{_LITERT}/android_arm64/{GPU_ACCELERATOR}",
        CLASSIC_BENCHMARK: f"{_TFLITE}/android_aarch64_benchmark_model",
    },
    "armeabi-v7a": {CLASSIC_BENCHMARK: f"{_TFLITE}/android_arm_benchmark_model"},
    "x86_64": {BENCHMARK: f"{_LITERT}/android_x86_64/{BENCHMARK}"},
}
_SILENCE_SECONDS = 60


def set_up(phone: Phone, folder: PathLike | None, say: Callable[[str], None]) -> None:
    """Pushes the programs and libraries of `folder`, and downloads what is still missing."""
    pushed = {path.name: path for path in _own_files(folder)} if folder is not None else {}
    for name, path in pushed.items():
        with reporting(path, "read"):
            _install(phone, name, path.read_bytes())
        say(f"Pushed {path}")
    for name, url in DOWNLOADS.get(phone.getprop("ro.product.cpu.abi"), {}).items():
        if not phone.has(name):
            say(f"Fetching {url}")
            _install(phone, name, _downloaded(url, name))
    abilities = {
        "times CompiledModel": BENCHMARK,
        "checks CompiledModel's outputs": RUN_MODEL,
        "times and checks the Interpreter": CLASSIC_BENCHMARK,
    }
    for ability, name in abilities.items():
        state = "ready" if phone.has(name) else "missing; build it from LiteRT, and pass --from DIR"
        say(f"{name}, which {ability}: {state}")


def _own_files(folder: PathLike) -> list[Path]:
    programs = (BENCHMARK, RUN_MODEL, CLASSIC_BENCHMARK)
    with reporting(folder, "read"):
        files = [
            f for f in sorted(Path(folder).iterdir()) if f.name in programs or f.suffix == ".so"
        ]
    if not files:
        raise InputError(f"--from: {folder} holds no {', '.join(programs)} or .so library")
    return files


def _downloaded(url: str, name: str) -> bytes:
    try:
        with urlopen(url, timeout=_SILENCE_SECONDS) as answer:
            content: bytes = answer.read()
        if not content.startswith(b"\x7fELF"):  # such as the page of a proxy
            raise OSError("the answer is no program")
    except (OSError, HTTPException) as error:
        raise TargetError(
            f"cannot download {url}: {error}; save it as {name} yourself, and pass --from DIR"
        ) from None
    return content


def _install(phone: Phone, name: str, content: bytes) -> None:
    """Under another name first, so that half a copy never counts."""
    phone.push({(part := f"{HOME}/tac-opt.part"): content})
    for command in (["chmod", "755", part], ["mv", part, f"{HOME}/{name}"]):
        code, output = phone.shell(command)
        if code:
            raise TargetError(f"cannot put {name} on {phone.name}: {output.strip()}")

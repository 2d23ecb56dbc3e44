"""Installing, from wheels made here, and a stand-in program that breaks in each way."""

import hashlib
import io
import zipfile

import pytest
from pypdf import PdfWriter

from tac_opt.backends.qualcomm import installation as toolchain
from tac_opt.backends.qualcomm.installation import cached_toolchain
from testkit.graphs import chain
from tests.resources import require, require_qualcomm

WORKS = "#!/bin/sh\ncp model.tflite out.tflite\n"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    try:
        toolchain.require_platform()
    except ValueError:
        require(False, "x86-64 Linux")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tac-opt"


@pytest.fixture
def publish(cache, tmp_path, monkeypatch):
    """Offers pip three wheels like the real ones, and no index."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))

    def wheel(constant, files):
        own = getattr(toolchain, constant)
        stem = f"{own.project.replace('-', '_')}-{own.release}"
        with zipfile.ZipFile(path := tmp_path / f"{stem}-py3-none-any.whl", "w") as archive:
            metadata = f"Metadata-Version: 2.1\nName: {own.project}\nVersion: {own.release}\n"
            archive.writestr(f"{stem}.dist-info/METADATA", metadata)
            archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            for name, content in files.items():
                archive.writestr(name, content)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        monkeypatch.setattr(toolchain, constant, own._replace(sha256=digest))

    def all_three(program=WORKS):
        writer, licence = PdfWriter(), io.BytesIO()
        writer.add_blank_page(9, 9)
        writer.write(licence)
        names = {"libQnnHtp.so": "", "libGenie.so": "", "Qualcomm_LICENSE.pdf": licence.getvalue()}
        names["libonnxruntime_providers_qnn.so"] = ""
        natives = ("libonnxruntime.so.1.32.0", "onnxruntime_pybind11_state.so")
        wheel("ONNX_RUNTIME", {f"onnxruntime/capi/{name}": "" for name in natives})
        wheel("QNN", {f"onnxruntime_qnn/{name}": content for name, content in names.items()})
        wheel("LITERT", {"ai_edge_litert/tools/apply_plugin_main": program})

    return all_three


@pytest.mark.parametrize("answer", ["n\n", "\n", "", "maybe\n"])
def test_nothing_is_downloaded_without_a_yes(command, cache, monkeypatch, answer):
    monkeypatch.delattr(toolchain, "_pip_download")
    result = command("toolchain", "install", "qualcomm", input=answer)
    assert "AI Stack License" in result.stdout
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "--accept-licence" in result.stderr
    assert not list(cache.iterdir())


@pytest.mark.slow
def test_installing_keeps_only_what_it_needs_and_is_done_once(command, cache, publish):
    publish()
    assert "qualcomm  not installed" in command("toolchain", "list").stdout
    assert command("toolchain", "install", "qualcomm", input="r\nn\n").exit_code == 2
    assert not list(cache.iterdir())

    result = command("toolchain", "install", "Qualcomm", input="Y\r\n")
    assert result.exit_code == 0
    assert "Downloading onnxruntime-qnn" in result.stderr
    kept = {path.name for path in cache.rglob("*") if path.is_file()}
    emulator = {"libonnxruntime.so.1.32.0", "libonnxruntime_providers_qnn.so"}
    assert kept == {"apply_plugin_main", "libQnnHtp.so", "Qualcomm_LICENSE.pdf", *emulator}
    assert "qualcomm  installed" in command("toolchain", "list").stdout
    assert "Already installed" in command("toolchain", "install", "qualcomm").stdout

    cached_toolchain().onnx_runtime.unlink()  # as an earlier release left it
    assert "lacks ONNX Runtime" in " ".join(command("toolchain", "list").stdout.split())
    assert command("toolchain", "install", "qualcomm", "--accept-licence").exit_code == 0
    assert cached_toolchain().can_emulate

    cached_toolchain().program.write_text("#!/bin/sh\nexit 1\n")
    result = command("toolchain", "install", "qualcomm", "--accept-licence")
    assert "installing it again" in result.stderr
    assert cached_toolchain().program.read_text() == WORKS


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hash", "program"])
def test_a_failed_install_leaves_nothing(command, cache, publish, monkeypatch, fault):
    publish(WORKS if fault == "hash" else "#!/bin/sh\nexit 3\n")
    if fault == "hash":
        monkeypatch.setattr(toolchain, "QNN", toolchain.QNN._replace(sha256="0" * 64))
    result = command("toolchain", "install", "qualcomm", "--accept-licence")
    assert (result.exit_code, result.stderr.count("error: ")) == (2, 1)
    assert {"hash": "DO NOT MATCH THE HASHES", "program": "exit code 3"}[fault] in result.stderr
    assert not list(cache.iterdir())


@pytest.mark.slow
def test_a_users_own_sdk_needs_no_licence_and_gives_verdicts(command, tmp_path, monkeypatch):
    real = require_qualcomm()
    (tmp_path / "qairt/lib").mkdir(parents=True)
    (tmp_path / "qairt/lib/x86_64-linux-clang").symlink_to(real.libraries)
    with zipfile.ZipFile(tmp_path / "litert.whl", "w") as wheel:
        for path in (real.program, *real.plugins.iterdir()):
            wheel.write(path, path.relative_to(real.folder))
    wheels = {toolchain.LITERT: tmp_path / "litert.whl"}
    monkeypatch.setattr(toolchain, "_pip_download", lambda wheel, *_: wheels[wheel])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    result = command("toolchain", "install", "qualcomm", "--sdk", tmp_path / "qairt")
    assert (result.exit_code, "Accept" in result.stdout) == (0, False)
    model = chain(tmp_path, "ABS", "ZEROS_LIKE")
    summary = command("measure", model, "--qualcomm", "-o", tmp_path / "costs.json").stdout
    assert "1 op taken, 1 refused" in summary
    assert "your own SDK" in summary


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["qualcom"], "did you mean qualcomm"),
        (["vela"], "pip install"),
        (["qualcomm", "--sdk", "."], "holds no lib/x86_64-linux-clang/libQnnHtp.so"),
    ],
)
def test_wrong_arguments_get_one_error(command, cache, arguments, words):
    result = command("toolchain", "install", *arguments)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr


@pytest.mark.parametrize(
    ("program", "code", "words"),
    [
        (None, 2, "is not installed; run: tac-opt toolchain install qualcomm"),
        ("not a program", 2, "cannot start Qualcomm's compiler"),
        ("#!/bin/sh\nkill -SEGV $$\n", 2, "it crashes (Segmentation fault)"),
        ("#!/bin/sh\nexit 0\n", 2, "writes no model"),
        ("#!/bin/sh\necho rubbish > out.tflite\n", 2, "writes no model"),
        ("#!/bin/sh\nsleep 600 & wait\n", 4, "did not finish in 0.5 s"),
        # It survives the first, small model.
        (f"{WORKS}[ $(wc -c < model.tflite) -lt 2000 ] || kill -ABRT $$\n", 2, "crashes (Aborted)"),
    ],
)
def test_a_missing_crashing_or_hanging_compiler_is_one_error(
    command, cache, tmp_path, program, code, words
):
    if program is not None:
        stand_in = cached_toolchain()
        for path in (stand_in.program, stand_in.libraries / "libQnnHtp.so"):
            path.parent.mkdir(parents=True)
            path.write_text(program)
            path.chmod(0o755)
    model, costs = chain(tmp_path, *["ABS"] * 40), tmp_path / "costs.json"
    limit = 0.5 if code == 4 else 30
    result = command("measure", model, "--qualcomm", "-o", costs, "--op-time-limit", limit)
    assert (result.exit_code, result.stderr.count("\n")) == (code, 1)
    assert words in result.stderr
    assert not costs.exists()

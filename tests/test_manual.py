"""The manual's links, lengths and commands, and the public names."""

import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

import tac_opt
from testkit.containers import task_of
from tests.resources import DETECTOR, EXAMPLES, ROOT, require, require_qualcomm

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "CHANGELOG.md"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_source_cites_only_pages_that_exist():
    files = [*(ROOT / "tac_opt").rglob("*.py"), *(ROOT / "tac_opt").rglob("*.toml")]
    cited = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert cited <= {page.relative_to(ROOT).as_posix() for page in PAGES}


@pytest.mark.parametrize("name", tac_opt.__all__)
def test_each_public_name_loads_and_is_described(name):
    assert getattr(tac_opt, name).__name__ == name
    assert re.search(rf"`{name}\b", (ROOT / "docs/reference/python.md").read_text())


@pytest.mark.slow
def test_the_page_on_streams_runs_as_written(command, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/reference/streams.md").read_text()
    lines = re.findall(r"^tac-opt (.*)", page, re.MULTILINE)
    assert [command(*shlex.split(line)).exit_code for line in lines] == [0] * 6
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(program, names := {})
    assert names["outputs"]


def test_the_developers_page_names_only_what_exists():
    package, text = ROOT / "tac_opt", (ROOT / "docs/development.md").read_text()
    spans = set(re.findall(r"`([\w./]+)`", text))
    paths = {span for span in spans if "/" in span and not span.startswith("../")}
    assert [p for p in paths if not ((package / p).exists() or (ROOT / p).exists())] == []
    layers = {path.stem for path in package.iterdir() if not path.name.startswith("_")}
    dotted = {s for s in spans - paths if s.partition(".")[0] in layers and "." in s}
    names = [name for name in dotted if not name.endswith(".py")]
    assert len(names) > 15
    assert all(pkgutil.resolve_name(f"tac_opt.{name}") for name in names)
    table = text[text.index("## Layers") :].split("\n\n")[2]
    rows = [re.findall(r"`(\w+)", row.split("|")[1]) for row in table.splitlines()[2:]]
    (contract, *_) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
        "contracts"
    ]
    assert [" | ".join(row) for row in reversed(rows)] == contract["layers"]


@pytest.mark.parametrize(("page", "most"), [("README.md", 800), ("docs/guide.md", 5000)])
def test_it_stays_short(page, most):
    assert len((ROOT / page).read_text().split()) <= most


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_readme_runs_as_written_and_shows_the_real_report(command, in_a_clone, tmp_path):
    page = (ROOT / "README.md").read_text()
    shutil.copy(DETECTOR, "model.tflite")
    shutil.copy(EXAMPLES / "filters.pbtxt", "f.pbtxt")
    (tmp_path / "bundle.task").write_bytes(task_of([("a.tflite", DETECTOR.read_bytes())]))
    first, *others = (
        command(*line.split()) for line in re.findall(r"tac-opt (solve [^`\n]*)", page)
    )
    assert [result.exit_code for result in (first, *others)] == [0] * 4
    (excerpt,) = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert " ".join(first.stdout.split()).startswith(" ".join(excerpt.split()))


@pytest.mark.slow
def test_the_guide_runs_as_written(command, in_a_clone):
    """But for what needs a device, or the user's consent to a licence."""
    require_qualcomm()
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    assert "--deploy" in blocks[0][1]
    for language, block in blocks:
        if language == "python":
            exec(block, {})
        for line in block.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line)
            if program == "python":
                subprocess.run([sys.executable, *words], check=True)
            elif not re.search("--target|setup-phone|toolchain install", line):
                assert (result := command(*words)).exit_code == 0, (line, result.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_the_main_job_runs_once_installed(source, tmp_path):
    require(shutil.which("git") and (ROOT / ".git").exists(), "a clone, and git")

    def python(*words, **options):
        done = subprocess.run(
            [sys.executable, *map(str, words)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            **options,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    wanted, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", ROOT)
        (wanted,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", site, wanted)
    outside = {"env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in python("-c", "import tac_opt; print(tac_opt.__file__)", **outside)
    flags = ["--filters", EXAMPLES / "filters.pbtxt", "--deploy", "fast.tflite", "--html", "a.html"]
    assert "Checked CPU" in python(site / "bin/tac-opt", "solve", DETECTOR, *flags, **outside)

"""The manual's links, and the public names."""

import pkgutil
import re
import shlex
import tomllib

import pytest

import tac_opt
from tests.resources import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    cited = {name for file in files for name in re.findall(r"docs/(\w+\.md)", file.read_text())}
    assert cited <= {page.name for page in PAGES}


@pytest.mark.parametrize("name", tac_opt.__all__)
def test_each_public_name_loads_and_is_described(name):
    assert getattr(tac_opt, name).__name__ == name
    assert re.search(rf"`{name}\b", (ROOT / "docs/python.md").read_text())


@pytest.mark.slow
def test_the_page_on_streams_runs_as_written(command, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/streams.md").read_text()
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

"""The manual's links, and the public names."""

import re
import shlex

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

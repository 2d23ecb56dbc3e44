"""The manual's links, and the public names."""

import re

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

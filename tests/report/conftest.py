import shutil

import pytest
from playwright.sync_api import sync_playwright

from tac_opt.report.html import render_html
from tests.resources import require


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    require(chromium, "chromium on PATH")
    # Emulating a GPU would cost more than drawing without one.
    options = {"executable_path": chromium, "args": ["--disable-gpu"]}
    with sync_playwright() as playwright, playwright.chromium.launch(**options) as launched:
        yield launched


@pytest.fixture
def visit(browser, tmp_path):
    """Opens an outcome's page. Any console message, error, dialog or request fails the test."""
    path, pages, complaints = tmp_path / "report.html", [], []

    def open_page(outcome, **screen):
        """The test's first call chooses the screen."""
        if not pages:
            pages.append(page := browser.new_page(**screen))
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda complaint: complaints.append(complaint))
            page.on("request", lambda r: r.url == path.as_uri() or complaints.append(r.url))
        else:
            pages[0].goto("about:blank")
        path.write_text(render_html(outcome), encoding="utf-8")
        pages[0].goto(path.as_uri())
        return pages[0]

    yield open_page
    for page in pages:
        page.close()
    assert not complaints

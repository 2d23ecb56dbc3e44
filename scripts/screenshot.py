"""Regenerates docs/report.png, the guide's picture of the HTML report. Needs chromium on PATH."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tac_opt.api import solve_outcome
from tac_opt.report.html import render_html

ROOT = Path(__file__).resolve().parent.parent
PICTURE = ROOT / "docs/report.png"
MAX_BYTES = 400_000
WIDTH, HEIGHT = 1200, 1000


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    examples = ROOT / "examples"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("examples").symlink_to(examples)
        settings = {"inputs": "examples/samples.npz", "deploy": "fast.tflite"}
        outcome = solve_outcome("examples/encoder.tflite", settings)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        page.set_content(render_html(outcome))
        bottom = page.evaluate("document.querySelector('#changes').getBoundingClientRect().bottom")
        picture = page.screenshot(
            full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom + 16}
        )
    if len(picture) > MAX_BYTES:
        sys.exit(f"the picture takes {len(picture):,} bytes, over the limit of {MAX_BYTES:,}")
    PICTURE.write_bytes(picture)


if __name__ == "__main__":
    main()

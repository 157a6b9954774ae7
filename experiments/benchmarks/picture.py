"""Takes the README's picture from a run's report: `python picture.py RUN_DIR docs/front.png`."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
        viewport={"width": 860, "height": 900}
    )
    page.goto(Path(sys.argv[1], "report.html").resolve().as_uri())
    page.wait_for_selector("#front .point")
    page.locator("#front").screenshot(path=sys.argv[2])

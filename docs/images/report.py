"""Takes report.png: the demo's page, once its finding has been clicked. Use a quiet machine.

python docs/images/report.py, with chromium installed
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

WIDTH, TABLE_PIXELS = 1100, 186

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    subprocess.run([sys.executable, "-m", "layertap", "demo", "--folder", folder], check=True)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": WIDTH, "height": 2000})
    page.goto(Path(folder, "report.html").as_uri())
    page.locator(".finding", has_text="Backend fallback").get_by_role("button").first.click()
    page.evaluate("scrollTo(0, 0)")
    page.mouse.move(0, 0)
    top = page.locator("#layers").evaluate("table => table.getBoundingClientRect().top")
    page.set_viewport_size({"width": WIDTH, "height": round(top) + TABLE_PIXELS})
    page.screenshot(path=Path(__file__).with_suffix(".png"))

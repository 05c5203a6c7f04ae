"""Save the top of a report, down to its first plot, as docs/report.png. Requires the `browser` extra."""

import argparse
import shutil
from pathlib import Path

from check_reports import BROWSER_FLAGS
from playwright.sync_api import sync_playwright

IMAGE_PATH = Path(__file__).parents[1] / "docs" / "report.png"
WIDTH = 960

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS.split())
        page = browser.new_page(viewport={"width": WIDTH, "height": 1200})
        page.goto(parser.parse_args().report.resolve().as_uri())
        page.wait_for_timeout(500)
        chart_box = page.locator(".chart").first.bounding_box()
        clip = {"x": 0, "y": 20, "width": WIDTH, "height": chart_box["y"] + chart_box["height"] - 10}
        page.screenshot(path=IMAGE_PATH, clip=clip, full_page=True)

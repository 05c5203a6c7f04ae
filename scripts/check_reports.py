"""Open each kind of report in headless Chromium, at a desktop and a phone width. Requires the `browser` extra.

Fails on a console error, a network request, a clipped label, injected markup, or a report on 1,000,000 rows that is
too large or too slow. Give report files as arguments to check those instead.
"""

import argparse
import contextlib
import shutil
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright
from scipy.signal import lfilter

from latentdrift import cli

VIEWPORTS = {"desktop": {"width": 1280, "height": 900}, "phone": {"width": 360, "height": 740}}
BROWSER_FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
MARKUP_NAME = "</script><b>"
MAX_BYTE_COUNT, MAX_LOAD_SECONDS = 5_000_000, 2.0
LONG_ROW_COUNT = 1_000_000

# Records each label that is drawn beyond its canvas. Resizing or clearing a canvas discards its labels.
CANVAS_PROBE = """
window.clippedLabels = new Map();
const context = CanvasRenderingContext2D.prototype, { fillText, clearRect } = context;
context.clearRect = function (...values) { clippedLabels.delete(this.canvas); clearRect.apply(this, values); };
context.fillText = function (text, x, y) {
  const box = this.measureText(text), { width, height } = this.canvas;
  const margins = [x - box.actualBoundingBoxLeft, width - x - box.actualBoundingBoxRight,
                   y - box.actualBoundingBoxAscent, height - y - box.actualBoundingBoxDescent];
  if (Math.min(...margins) < -1) clippedLabels.set(this.canvas, text);
  fillText.call(this, text, x, y);
};
"""
FIND_PROBLEMS = """() => {
  const expectedBold = ".cards div > b:first-child, td > b:only-child, .panel-header > b";
  const checks = {
    "the page is wider than the window": document.documentElement.scrollWidth > innerWidth,
    "a table is cut off on a phone": innerWidth < 600 &&
      [...document.querySelectorAll(".scroll")].some((box) => box.scrollWidth > box.clientWidth),
    "empty chart": document.querySelector(".chart:not(:has(canvas))"),
    "injected markup": document.querySelector(`b:not(${expectedBold})`),
  };
  const clipped = [...clippedLabels.values()].map((text) => `clipped label ${text}`);
  return [...clipped, ...Object.keys(checks).filter((problem) => checks[problem])];
}"""
GET_VISIBLE_SPANS = "chartViews[0].plots.map((plot) => plot.scales.x.max - plot.scales.x.min)"


def write_log(path, row_count, seed):
    """Write a log of two heaters, with dates, and with names in markup and in other scripts."""
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(0, 100, (row_count // 25 + 1, 2)).repeat(25, 0)[:row_count]
    outputs = lfilter([0, 0.1], [1, -0.9], inputs @ [[0.5, 10], [0.1, 40]], axis=0)
    outputs += [20, 101_325] + rng.normal(size=outputs.shape) * [0.2, 20]
    frame = pd.DataFrame(np.hstack([inputs, outputs]).round(3), columns=["q1", "мощность", "温度", MARKUP_NAME])
    frame.insert(0, "time", pd.date_range("2025-03-01", periods=row_count, freq="10s"))
    frame.to_csv(path, index=False)


def create_reports(directory):
    """Run a job of each kind in `directory`, and return the paths of the reports."""
    for seed, (name, row_count) in enumerate({"log": 1_500, "new": 800, "long": LONG_ROW_COUNT}.items()):
        write_log(directory / f"{name}.csv", row_count, seed)
    training = "task=train data=file data.path=log.csv data.test_path=new.csv data.inputs=[q1,'мощность']"
    linear_training = f"{training} model.hidden=[] model.latent_size=2 trainer.max_steps=10"
    commands = {
        "simulate": "task=simulate data.trajectories=3 data.steps=200",
        "train": linear_training,
        "filter": "task=filter ckpt_path=train data=file data.path=new.csv",
        "forecast": "task=forecast ckpt_path=train data=file data.path=new.csv",
        "what_if": "task=forecast ckpt_path=train data=file data.path=new.csv task.extend=100",
        "export": "task=export ckpt_path=train",
        "smooth": "task=smooth ckpt_path=train data=file data.path=new.csv filter=ekf",
        "control": "task=control model=known data=pendulum task.steps=20 task.samples=64",
        "study": "experiment=planning task.episodes=2 task.steps=4 task.samples=64 task.drifts=[0,3]",
        "compare": "task=compare model=known data.trajectories=3 data.steps=150",
        "perturb": "task=perturb model=known data.steps=70 task.perturbations=8",
        "recursive": f"{training} model=recursive_ssm trainer.max_steps=3",
        "track": "task=track ckpt_path=recursive data=file data.path=new.csv",
        "sweep": f"-m {linear_training} trainer.refit=false data.outputs=['温度'],['{MARKUP_NAME}'] seed=0,1",
        "report": "task=report task.sweep=sweep",
        "long": "task=filter ckpt_path=train data=file data.path=long.csv filter=ekf",
    }
    for name, command in commands.items():
        directory_key = "hydra.sweep.dir" if command.startswith("-m") else "hydra.run.dir"
        arguments = ["latentdrift", *command.split(), "logger=none", f"{directory_key}={name}"]
        with contextlib.chdir(directory), patch.object(sys, "argv", arguments):
            cli.main()
    return sorted(directory.glob("*/report.html"))


def check_report(browser, path, viewport_name, screenshot_directory):
    """Return the problems of one report at one width."""
    page, problems = browser.new_page(viewport=VIEWPORTS[viewport_name]), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: request.url != path.as_uri() and problems.append(f"request {request.url[:80]}"))
    page.add_init_script(CANVAS_PROBE)
    start_time = time.perf_counter()
    page.goto(path.as_uri())
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    load_seconds, byte_count = time.perf_counter() - start_time, path.stat().st_size
    if load_seconds > MAX_LOAD_SECONDS or byte_count > MAX_BYTE_COUNT:
        problems.append("too slow or too large")
    problems += page.evaluate(FIND_PROBLEMS)
    page.screenshot(path=screenshot_directory / f"{path.parent.name}-{viewport_name}.png", full_page=True)
    if page.locator(".chart").count():
        problems += check_zoom(page)
    print(f"{path.parent.name:12} {viewport_name:8} {byte_count / 1e6:5.2f} MB {load_seconds:5.2f} s", *problems)
    page.close()
    return problems


def check_zoom(page):
    """Dragging across a third of the first chart must zoom all of its panels."""
    spans = np.array(page.evaluate(GET_VISIBLE_SPANS))
    plot_area = page.locator(".u-over").first
    width = plot_area.bounding_box()["width"]
    start, end = ({"x": fraction * width, "y": 20} for fraction in (1 / 3, 2 / 3))
    plot_area.drag_to(plot_area, source_position=start, target_position=end, steps=3)
    is_zoomed = np.allclose(page.evaluate(GET_VISIBLE_SPANS), spans / 3, rtol=0.1)
    return page.evaluate(FIND_PROBLEMS) + ([] if is_zoomed else ["dragging does not zoom"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", type=Path)
    parser.add_argument("--output-directory", type=Path, default=Path("outputs/reports"))
    arguments = parser.parse_args()
    directory = arguments.output_directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    executable_path = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    paths = [path.resolve() for path in arguments.reports] or create_reports(directory)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=BROWSER_FLAGS.split())
        problems = [check_report(browser, path, name, directory) for path in paths for name in VIEWPORTS]
    print(f"Screenshots: {directory}")
    sys.exit(any(problems))


if __name__ == "__main__":
    main()

"""Run the code blocks of the README and the docs, each page in its own working directory."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from conftest import run_main, simulate_plant_log

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if CODE_BLOCK.search(page.read_text("utf-8"))]


def run_shell_line(line, monkeypatch):
    """Run a documented command in this process. A `make` target is only checked to exist."""
    match shlex.split(line, comments=True):
        case [] | ["source", *_]:
            pass
        case ["cd", directory]:
            monkeypatch.chdir(directory)
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["latentdrift", *arguments] if "--help" in arguments:
            with pytest.raises(SystemExit, match="0"):
                run_main(*arguments)
        case ["latentdrift", *arguments]:
            step_limit = ["trainer.max_steps=2"] if "task=train" in arguments else []
            run_main(*arguments, "logger=none", *step_limit)
        case _:
            pytest.fail(f"unsupported command: {line}")


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copytree(ROOT / "examples", "examples")
    for seed, file_name in enumerate(("log.csv", "new.csv")):
        simulate_plant_log(300, seed).to_csv(file_name, index=False)
    namespace = {}
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, namespace)
        elif language != "text":  # a diagram or sample output
            for line in code.splitlines():
                run_shell_line(line, monkeypatch)


def test_quickstart_ends_with_a_report(run, capsys):
    quickstart = run("experiment=quickstart", "data.trajectories=20", "data.steps=300", "trainer.max_epochs=10")
    assert f"Report: {quickstart.path / 'report.html'}" in capsys.readouterr().out
    metrics = quickstart.metrics
    assert metrics["consistent/rmse"] < min(metrics["bootstrap/rmse"], metrics["projected/rmse"])


def test_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w/-]+\.md)(?:#[\w-]+)?\)", page.read_text("utf-8")):
            assert (page.parent / target).is_file(), f"{page.name}: {target}"

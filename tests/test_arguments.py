"""The command's arguments, its error messages, and the process that it runs in."""

import shlex
import signal
import sys
from pathlib import Path

import probe_task
import pytest
import torch
from conftest import run_main
from hydra.core.override_parser.overrides_parser import OverridesParser
from probe_task import PROBE_TASK
from tqdm import tqdm

from latentdrift.cli.overrides import quote_argument
from latentdrift.errors import LatentDriftError
from latentdrift.reporting.result import Result

FILE_NAMES = [
    *("données.csv", "log (1).csv", "log(1)", "log (1,2).csv", "2024_01_05", "1.10", "1e3", "0", "l'été.csv"),
    *("a=b&c#1.csv", "[2024] log [a]", "logs/[ab].csv", "PROGRA~1/log.csv", r"C:\données\log.csv", "smile).csv"),
]


def parse_argument(argument):
    return OverridesParser.create().parse_override(quote_argument(argument))


@pytest.mark.parametrize("key", ["data.path", "data.val_path", "ckpt_path", "task.state_path", "hydra.sweep.dir"])
def test_paths_are_read_as_typed(key):
    assert [parse_argument(f"{key}={name}").value() for name in FILE_NAMES] == FILE_NAMES


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("data.path=~/log.csv", str(Path.home() / "log.csv")),
        ("data.path=null", None),
        ("data.path='a,b.csv'", "a,b.csv"),
        (r"data.path=log\ \(1\).csv", "log (1).csv"),
        ("data.path=${ckpt_path}/é.csv", "${ckpt_path}/é.csv"),
        ("data.path=[é.csv, 'a,b.csv', log (1).csv]", ["é.csv", "a,b.csv", "log (1).csv"]),
        ("data.outputs=[température,T (°C),flow [m3/h],2,1.10]", ["température", "T (°C)", "flow [m3/h]", 2, "1.10"]),
        ("data.outputs=[]", []),
        ("data.sheet=2024_01_05", "2024_01_05"),
        ("data.dt=1.10", 1.1),
    ],
)
def test_values(argument, expected):
    assert parse_argument(argument).value() == expected


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("data.path=é.csv,log (1).csv,1.10", ["é.csv", "log (1).csv", "1.10"]),
        ("data.path=choice(é.csv,b.csv)", ["é.csv", "b.csv"]),
        ("data.outputs=[é],[a,b]", [["é"], ["a", "b"]]),
        ("data.sheet=range(2)", [0, 1]),
    ],
)
def test_sweep_syntax(argument, expected):
    key = argument.partition("=")[0]
    job_values = parse_argument(argument).sweep_string_iterator()
    assert [OverridesParser.create().parse_override(f"{key}={value}").value() for value in job_values] == expected


def test_the_command_reads_and_writes_paths_that_need_quotes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "données (1).csv").write_text("y\n1\n")
    data_overrides = "data=file", "data.path=~/données (1).csv"
    run_main(*PROBE_TASK, *data_overrides, "logger=none", "hydra.run.dir=~/résultats")
    run_main("-m", *PROBE_TASK, *data_overrides, "logger=none", "hydra.sweep.dir=2024_01_05")
    assert (tmp_path / "résultats/metrics.json").exists() and (tmp_path / "2024_01_05/0/metrics.json").exists()


@pytest.mark.parametrize(("value", "expected"), [("été", "été"), ("l'été $1", "l'été $1"), ("[é,2]", ["é", 2])])
def test_the_message_shows_a_form_that_works(run_failing_cli, value, expected):
    (argument,) = shlex.split(run_failing_cli(f"+model.label={value}").partition(" write ")[2])
    assert parse_argument(argument).value() == expected


def test_a_users_file_may_not_shadow_a_built_in_one(run_failing_cli, tmp_path):
    (tmp_path / "conf/data").mkdir(parents=True)
    (tmp_path / "conf/data/lorenz96.yaml").write_text("size: 5\n")
    assert "rename it" in run_failing_cli(f"--config-dir={tmp_path}/conf")


def test_an_error_after_a_progress_bar_starts_on_its_own_line(run, monkeypatch, capsys):
    def run_failing_task(job):
        progress_bar = tqdm(total=2, file=sys.stderr)
        raise LatentDriftError(f"stopped at {progress_bar.n}")

    monkeypatch.setattr(probe_task, "run_probe", run_failing_task)
    with pytest.raises(SystemExit, match="1") as _keeps_the_bar_open:
        run(*PROBE_TASK)
    assert "latentdrift: error: stopped at 0" in capsys.readouterr().err.split("\n")


def test_a_launchers_sigterm_handler_stays_installed(run, monkeypatch):
    received_signals = []

    def run_preempted_task(job):
        signal.raise_signal(signal.SIGTERM)
        return Result("Probe", None)

    monkeypatch.setattr(probe_task, "run_probe", run_preempted_task)
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: received_signals.append(number))
    try:
        run(*PROBE_TASK)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert received_signals == [signal.SIGTERM]


def test_the_thread_count_respects_a_cpu_quota(run, monkeypatch):
    monkeypatch.setattr("latentdrift.cli.runner._DEFAULT_THREAD_COUNT", 8)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes the minimum of this and the cgroup's quota
    monkeypatch.setattr(
        probe_task, "run_probe", lambda job: Result("Probe", None, {"threads": torch.get_num_threads()})
    )
    assert run(*PROBE_TASK).metrics == {"threads": 1}

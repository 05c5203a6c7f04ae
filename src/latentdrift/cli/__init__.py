"""The `latentdrift` command. Torch is not imported until a job starts."""

import difflib
import gc
import importlib
import os
import re
import sys
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from latentdrift.cli import config
from latentdrift.cli.console import LineTrackingStream, exit_with_error, format_error
from latentdrift.cli.interrupts import handle_interrupts
from latentdrift.cli.overrides import describe_parse_error, quote_argument
from latentdrift.cli.schemas import register_schemas
from latentdrift.cli.sweep import monitor_sweep
from latentdrift.errors import LatentDriftError, require
lazy from latentdrift.cli.fingerprint import clear_source_cache
lazy from latentdrift.cli.runner import run_job

_INTERRUPTED_EXIT_CODE = 130


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then re-raises errors, and does not print them
    sys.path.append(os.getcwd())  # for the user's own `_target_`
    register_schemas()
    stderr: Any = LineTrackingStream(sys.stderr)
    with redirect_stderr(stderr), handle_interrupts():
        try:
            _reject_shadowed_configs(sys.argv)
            sys.argv[1:] = [quote_argument(argument) for argument in sys.argv[1:]]
            clear_source_cache()
            with monitor_sweep() as launch_id:
                _run_hydra(launch_id)
        except KeyboardInterrupt:
            exit_with_error("interrupted", _INTERRUPTED_EXIT_CODE)
        except (LatentDriftError, HydraException, OmegaConfBaseException, OSError) as error:
            exit_with_error(_describe_error(error))


def _run_hydra(launch_id: str) -> None:
    @hydra.main(config_path=str(config.CONF), config_name="config", version_base="1.3")
    def run_hydra_job(cfg: DictConfig) -> float:  # a closure, so that launchers pickle `launch_id` with it
        return _run_job_or_exit(cfg, launch_id)

    run_hydra_job()


def _run_job_or_exit(cfg: DictConfig, launch_id: str) -> float:
    _import_runner()
    try:
        return run_job(cfg, launch_id)
    except (LatentDriftError, OSError) as error:  # Hydra would print a line of its own before re-raising
        exit_with_error(format_error(error))


def _import_runner() -> None:
    """Exempt the libraries' objects from garbage collection, which would traverse them many times."""
    if "torch" in sys.modules:  # a later job, or a caller's process, whose objects must stay collectable
        return
    gc.disable()
    try:
        importlib.import_module("latentdrift.cli.runner")
        gc.freeze()
    finally:
        gc.enable()


def _describe_error(error: Exception) -> str:
    if isinstance(error, OverrideParseException):
        return describe_parse_error(error.override)
    if type_error_message := config.describe_type_error(error):
        return type_error_message
    message = format_error(error).split("Config search path")[0].split("See https")[0].strip()
    match = re.match(r"Could not override '([^']+)'", message)
    if match is None:
        return message
    key = match[1]
    similar_keys = difflib.get_close_matches(key, config.list_setting_names(), n=1, cutoff=0.75)
    if similar_keys == [key]:
        return f"the setting {key} needs another choice of {key.split('.')[0]}=…; see --help"
    return f"unknown setting {key}" + (f"; did you mean {similar_keys[0]}?" if similar_keys else "")


def _reject_shadowed_configs(arguments: list[str]) -> None:
    """Raise if a user's YAML file has the name of a built-in one, which Hydra would silently prefer."""
    for match in re.finditer(r"(?:^|\0)(?:--config-dir|-cd)[\0=]([^\0]+)", "\0".join(arguments)):
        config_directory = Path(match[1])
        for path in config_directory.rglob("*.yaml"):
            built_in_path = config.CONF / path.relative_to(config_directory)
            require(
                not built_in_path.exists() or built_in_path.samefile(path),
                f"{path} has the name of a built-in configuration; rename it",
            )

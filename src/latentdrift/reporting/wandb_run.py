"""Start and finish a Weights & Biases run, with a bounded delay if the server does not respond."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

lazy import wandb
lazy from wandb.sdk.lib.runid import generate_id

from latentdrift.settings.logger import DEFAULT_PROJECT, WandbSettings
from latentdrift.storage.formats import write_atomically

log = logging.getLogger(__name__)

# Fractions of `logger.timeout`. A job waits for at most one timeout of each of the three.
_INIT_TIMEOUT_FRACTION, _REQUEST_TIMEOUT_FRACTION, _FINISH_TIMEOUT_FRACTION = 0.25, 0.2, 0.45


class RunIdentity(NamedTuple):
    name: str
    group: str | None  # None outside a sweep
    job_type: str
    id_path: Path  # stores the run ID, so that a resumed job continues its run


@contextmanager
def open_run(
    settings: WandbSettings, default_directory: Path, config: dict[str, Any], identity: RunIdentity
) -> Iterator[wandb.Run]:
    """Yield a run, and finish it. W&B's own environment variables take precedence over `identity` and the directory."""
    root_directory = Path(os.environ.get("WANDB_DIR") or default_directory).expanduser().absolute()
    staging_directory = str(root_directory / "wandb" / "staging")  # an offline run needs its staged tables
    with _set_environment_defaults(
        WANDB_ERROR_REPORTING="false", WANDB_DATA_DIR=staging_directory, WANDB_CACHE_DIR=staging_directory
    ):
        run = _start_run(settings, root_directory, config, identity)
        exit_code = 1
        try:
            yield run
            exit_code = 0
        finally:
            _finish_run(run, exit_code)


def call_with_timeout(request: Callable[[], object], settings: WandbSettings) -> None:
    """Raise TimeoutError if `request` blocks. wandb queries the server for each table and artifact that it logs."""
    future: Future[object] = Future()

    def run_request() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_request, daemon=True).start()  # the interpreter would wait for an executor's thread
    timeout = _REQUEST_TIMEOUT_FRACTION * settings.timeout
    try:
        future.result(timeout)
    except TimeoutError:
        raise TimeoutError(f"the server did not accept a table or an artifact within {timeout:g} s") from None


def _start_run(settings: WandbSettings, directory: Path, config: dict[str, Any], identity: RunIdentity) -> wandb.Run:
    # Unless it is silent, `wandb.login` queries the server for the user's name.
    user_settings = wandb.setup(wandb.Settings(silent=True)).settings
    user_run_id = user_settings.run_id if identity.group is None else None  # a sweep's jobs cannot share one ID
    arguments: dict[str, Any] = {
        "project": settings.project or user_settings.project or DEFAULT_PROJECT,
        "entity": settings.entity,
        "tags": list(dict.fromkeys([*settings.tags, *(user_settings.run_tags or ())])),
        "name": user_settings.run_name or identity.name,
        "group": user_settings.run_group or identity.group,
        "job_type": user_settings.run_job_type or identity.job_type,
        "id": user_run_id or _load_or_create_run_id(identity.id_path),
        "resume": user_settings.resume or "allow",
        "dir": directory,
        "config": config,
        "reinit": "create_new",
        "settings": wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
            init_timeout=_INIT_TIMEOUT_FRACTION * settings.timeout,
            finish_timeout=_FINISH_TIMEOUT_FRACTION * settings.timeout,
            finish_timeout_raises=True,
        ),
    }
    mode: Any = user_settings.mode if settings.mode == "auto" else settings.mode
    if mode != "online":
        return wandb.init(mode=mode, **arguments)
    if not _is_logged_in(user_settings):
        level = logging.WARNING if settings.mode == "online" else logging.DEBUG
        log.log(level, "Not logged in to Weights & Biases, so the run is offline")
        return wandb.init(mode="offline", **arguments)
    try:
        return wandb.init(mode="online", **arguments)
    except wandb.Error as error:
        log.warning("Cannot start an online Weights & Biases run, so the run is offline: %s", error)
        wandb.teardown()  # the service keeps the failed run's ID in use
        return wandb.init(mode="offline", **arguments)


def _finish_run(run: wandb.Run, exit_code: int) -> None:
    sync_directory = Path(run.settings.sync_dir)
    try:
        run.finish(exit_code)
    except TimeoutError:
        if sync_directory.name.startswith("run-"):  # `wandb sync` skips a directory without the prefix `offline-`
            sync_directory = sync_directory.rename(sync_directory.with_name(f"offline-{sync_directory.name}"))
        log.warning("The upload to Weights & Biases timed out; complete it with: wandb sync %s", sync_directory)


def _is_logged_in(user_settings: wandb.Settings) -> bool:
    """`wandb.login` returns False under WANDB_MODE=offline, which `logger.mode=online` overrides."""
    user_mode, user_settings.mode = user_settings.mode, "online"
    try:
        return wandb.login(prompt=False, verify=False)
    finally:
        user_settings.mode = user_mode


def _load_or_create_run_id(path: Path) -> str:
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(generate_id(), encoding="ascii")
    return path.read_text(encoding="ascii")


@contextmanager
def _set_environment_defaults(**defaults: str) -> Iterator[None]:
    unset_names = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in unset_names})
    try:
        yield
    finally:
        for name in unset_names:
            os.environ.pop(name, None)

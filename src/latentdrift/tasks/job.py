"""A task's view of its typed settings and its inputs: data, a model and a filter."""

import copy
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
lazy from pytorch_lightning import Callback

from latentdrift.checkpoint import Checkpoint, resolve_checkpoint_path
from latentdrift.data.files import expand_paths, read_files
from latentdrift.data.roles import TrainingColumns
from latentdrift.errors import require
from latentdrift.filters.base import Filter
from latentdrift.models.base import StateSpaceModel
from latentdrift.models.linear import LinearModel
from latentdrift.reporting.dashboard import Dashboard
from latentdrift.reporting.progress import ProgressBar, create_progress_bar
from latentdrift.series import Series
from latentdrift.settings.data import FileSettings
from latentdrift.settings.tasks import JobSettings, SimulationSettings
from latentdrift.systems.simulate import simulate
from latentdrift.tasks import inputs
lazy from latentdrift.training.learner import Learner
lazy from latentdrift.training.stages import StageRunner

STANDARD_INPUT = "-"  # as `data.path`
CONFIG_GROUPS = ("task", "data", "model", "filter", "trainer", "estimator", "callbacks", "logger")


class ComponentBuilder(Protocol):
    """Builds objects from the job's configuration.

    `option` names an option of the configuration group other than the selected one. It inherits the settings that
    the user changed, and `overrides` replace individual settings.
    """

    def parse_section[S](self, group: str, settings_class: type[S], beside: type | None = None) -> S:
        """Return the settings of `group` as a `settings_class`, ignoring the fields of the dataclass `beside`."""

    def resolve_target(self, group: str, option: str | None = None) -> Any:
        """Return the class or function that the group's `_target_` names, or None if it has no `_target_`."""

    def import_user_classes(self) -> None:
        """Import the user's `model` and `data` classes, so that a checkpoint that holds one can be loaded."""

    def is_learner_selected(self) -> bool:
        """Return whether `model._target_` is a `Learner`."""

    def build_system(self, option: str | None = None, **overrides: Any) -> Any:
        """Return the simulator of the `data` group: a `System` or a `SwitchedSystem`."""

    def build_model(self) -> StateSpaceModel:
        """Return the model of a `model` option that needs no training."""

    def build_learner(self, stage_runner: StageRunner, option: str | None = None) -> Learner:
        """Return the learner of the `model` group."""

    def build_callbacks(self) -> list[Callback]:
        """Return a new instance of each entry of the `callbacks` group."""

    def build_filter(self, model: StateSpaceModel, option: str | None = None, **overrides: Any) -> Filter:
        """Return the filter of the `filter` group for `model`."""


@dataclass
class Job:
    """The argument of a task function. docs/extending.md lists the public methods."""

    settings: JobSettings
    config: dict[str, Any]  # the resolved configuration, which the run directory records
    overrides: list[str]  # as given on the command line
    builder: ComponentBuilder
    dashboard: Dashboard = field(init=False, repr=False)  # the runner sets both before the task starts
    resume_directory: Path = field(init=False, repr=False)

    # Settings

    def section[S](self, name: str, settings_class: type[S], beside: type | None = None) -> S:
        """Return the configuration group `name` as a validated `settings_class`."""
        return self.builder.parse_section(name, settings_class, beside)

    @property
    def overridden_keys(self) -> list[str]:
        """The settings and groups that the command line sets."""
        return [override.lstrip("+~").partition("=")[0] for override in self.overrides]

    def reject_unused_overrides(self, *names: str, because: str = "this task does not use it") -> None:
        """Raise if the command line sets one of the settings `names`, or a setting inside one of these groups."""
        for key in self.overridden_keys:
            if key not in CONFIG_GROUPS:  # selecting an option is harmless
                require(key not in names and key.partition(".")[0] not in names, f"{key} is set, but {because}")

    def generator(self, purpose: str) -> torch.Generator:
        """Return an independent generator for each `purpose`. That of "filter" uses `seed` itself, as in a script."""
        if purpose == "filter":
            return torch.Generator().manual_seed(self.settings.seed)
        seed_sequence = np.random.SeedSequence([self.settings.seed, zlib.crc32(purpose.encode())])
        return torch.Generator().manual_seed(int(seed_sequence.generate_state(1)[0]))

    def create_progress_bar(self, description: str, total: int, unit: str = "rows") -> ProgressBar:
        """Return a bar for `total` units of work. `trainer.enable_progress_bar=false` disables it."""
        return create_progress_bar(description, total, unit, is_enabled=self.config["trainer"]["enable_progress_bar"])

    def list_input_files(self) -> list[Path]:
        """Return the data files, checkpoints and stream states that the settings name."""
        patterns = [self.config["data"].get(key) for key in ("path", "val_path", "test_path")]
        patterns.append(self.config["task"].get("inputs_path"))
        data_files = [
            file for pattern in patterns if pattern and pattern != STANDARD_INPUT for file in expand_paths(pattern)
        ]
        stored_paths = [path for path in (self.settings.ckpt_path, self.config["task"].get("state_path")) if path]
        stored_files = [file for file in map(resolve_checkpoint_path, stored_paths) if file.is_file()]
        state_files = [file for path in stored_paths for file in Path(path).expanduser().glob("*.state")]
        return data_files + stored_files + state_files

    # Data

    @property
    def is_simulated(self) -> bool:
        return "_target_" in self.config["data"]

    @cached_property
    def system(self) -> Any:
        """The simulator that `data` selects."""
        require(self.is_simulated, "this task needs a simulator, such as data=lorenz96, and not data=file")
        return self.builder.build_system()

    @cached_property
    def simulation_settings(self) -> SimulationSettings:
        return self.section("data", SimulationSettings, type(self.system).Settings)

    @property
    def simulation_backend(self) -> str:
        """Simulated data is drawn on the CPU, whatever `device` is."""
        return "eager" if self.settings.backend == "eager" else "auto"

    def simulate(self, purpose: str) -> Series:
        """Draw trajectories with the generator of `purpose`. For "train", a switched system does not switch."""
        settings, generator = self.simulation_settings, self.generator(purpose)
        if not isinstance(self.system, StateSpaceModel):
            return self.system.simulate(settings.trajectories, settings.steps, generator, changes=purpose != "train")
        return simulate(
            self.system,
            settings.trajectories,
            settings.steps,
            generator,
            observe_every=settings.observe_every,
            backend=self.simulation_backend,
        )

    def read(self, key: str = "path", like: TrainingColumns | None = None, *, blank_tail: bool = False) -> Series:
        """Read the files of `data.<key>`. `like` gives the default columns; `data.rows` applies to `data.path` only."""
        settings = self.section("data", FileSettings)
        if key != "path":
            settings = replace(settings, rows=None)
        return read_files(getattr(settings, key), settings, like, blank_tail=blank_tail)

    def get_file_settings(self, checkpoint: Checkpoint) -> FileSettings:
        """Return `data.*`, with the format settings that it inherits from `checkpoint`."""
        settings = self.section("data", FileSettings)
        return replace(settings, **inputs.select_inherited_settings(settings, checkpoint, self.overridden_keys))

    # Models

    def model_and_data(self, *, blank_tail: bool = False) -> tuple[Checkpoint, Series]:
        """Return the model that `ckpt_path` or `model` selects, and the data to run it on.

        `blank_tail` keeps the empty rows at the end of a file.
        """
        self.reject_unused_overrides("trainer", "callbacks", "data.val_path", "data.test_path")
        if self.settings.ckpt_path:
            checkpoint = self.load_checkpoint(self.settings.ckpt_path)
            series = self.simulate("test") if self.is_simulated else self._read_for_checkpoint(checkpoint, blank_tail)
        else:
            require(
                not self.builder.is_learner_selected(),
                "this task needs a trained model: set ckpt_path to the directory of a task=train run",
            )
            series = self.simulate("test") if self.is_simulated else self.read(blank_tail=blank_tail)
            checkpoint = self._build_untrained_checkpoint(series)
        series = inputs.adapt_series(series, checkpoint)
        if not self.is_simulated:
            inputs.require_same_time_unit(series, checkpoint.model)
        return checkpoint, series

    def load_checkpoint(self, path: str) -> Checkpoint:
        """Load the checkpoint, and record its training settings in `config` and on the dashboard."""
        self.reject_unused_overrides("model", because="the model comes from ckpt_path")
        self.builder.import_user_classes()
        checkpoint = Checkpoint.load(path)
        trained_section = checkpoint.settings.get("model", {})
        require(
            "model" not in self.overridden_keys
            or self.config["model"].get("_target_") == trained_section.get("_target_"),
            "model= selects another kind of model than the one in ckpt_path",
        )
        self.config["model"] = trained_section
        self.dashboard.log_config("training", checkpoint.settings)
        return checkpoint

    def _read_for_checkpoint(self, checkpoint: Checkpoint, blank_tail: bool) -> Series:
        settings = self.section("data", FileSettings)
        inherited_settings = inputs.select_inherited_settings(settings, checkpoint, self.overridden_keys)
        return inputs.read_for_checkpoint(settings, inherited_settings, checkpoint, blank_tail=blank_tail)

    def _build_untrained_checkpoint(self, series: Series) -> Checkpoint:
        """Wrap a model that needs no training: the simulator's equations, a linear model or a user's class."""
        section = self.config["model"]
        if "_target_" in section:
            model = self.builder.build_model()
        else:
            require(not section, f"unknown setting model.{next(iter(section), '')}")
            require(
                self.is_simulated,
                "model=known needs a simulator; for a file that task=simulate wrote, set ckpt_path to that run",
            )
            model = self.builder.build_system()
            require(isinstance(model, StateSpaceModel), "model=known needs a system whose equations do not switch")
        steps_by_row = type(model) is LinearModel and section.get("dt") is None
        return inputs.wrap_untrained_model(model, series, is_timed=not steps_by_row)

    # Filters

    def filter(self, model: StateSpaceModel, series: Series, name: str | None = None, **overrides: Any) -> Filter:
        """Return the selected filter, or the option `name`, for a copy of `model` on `device` and in `precision`."""
        device = inputs.get_available_device(self.settings.device)
        if self.settings.precision == "auto":
            filter_class = self.builder.resolve_target("filter", name)
            uses_float64 = filter_class.prefers_float64 or inputs.needs_float64(model, series)
        else:
            uses_float64 = self.settings.precision == "64"
        model = copy.deepcopy(model).to(device, torch.float64 if uses_float64 else torch.float32)
        return self.builder.build_filter(model, name, backend=self.settings.backend, **overrides)

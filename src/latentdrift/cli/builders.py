"""Build a job, and the objects that its task uses, from the Hydra configuration."""

import copy
from dataclasses import asdict
from functools import cache
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException, MissingConfigException
from omegaconf import DictConfig, OmegaConf

# Lightning takes seconds to import, and only the jobs that train need it.
lazy from pytorch_lightning import Callback

from latentdrift.cli.config import parse_settings
from latentdrift.errors import LatentDriftError, require
from latentdrift.filters.base import Filter
from latentdrift.models.base import StateSpaceModel
from latentdrift.models.linear import LinearModel
from latentdrift.reporting.result import Result
from latentdrift.settings.recursive import EstimatorSettings
from latentdrift.settings.tasks import JobSettings, LinearSettings, SimulationSettings
from latentdrift.tasks.job import CONFIG_GROUPS, Job
lazy from latentdrift.training.learner import Learner
lazy from latentdrift.training.stages import StageRunner

type ConfigSection = dict[str, Any]


def build_job(config: DictConfig, overrides: list[str]) -> Job:
    """Validate the top-level settings of `config` and return its job. No data file or checkpoint is read."""
    resolved_config: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    top_level_values = {key: value for key, value in resolved_config.items() if key not in CONFIG_GROUPS}
    settings = parse_settings(JobSettings, top_level_values, "")
    return Job(settings, resolved_config, overrides, HydraBuilder(copy.deepcopy(resolved_config)))


def run_task(job: Job) -> Result:
    """Call the function that `task._target_` names."""
    return _import_target(job.config["task"]["_target_"])(job)


class HydraBuilder:
    """Implements `tasks.job.ComponentBuilder`, which documents the methods, with `hydra.utils.instantiate`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def parse_section[S](self, group: str, settings_class: type[S], beside: type | None = None) -> S:
        return parse_settings(settings_class, self._config[group], f"{group}.", beside=beside)

    def resolve_target(self, group: str, option: str | None = None) -> Any:
        section = self._get_section(group, option)
        return _import_target(section["_target_"]) if "_target_" in section else None

    def import_user_classes(self) -> None:
        for group in ("model", "data"):
            target = self._config[group].get("_target_")
            # A checkpoint already finds the built-in classes, and a built-in learner would import Lightning.
            if target is not None and target.partition(".")[0] != "latentdrift":
                _import_target(target)

    def is_learner_selected(self) -> bool:
        target = self.resolve_target("model")
        # Ruling out a model first avoids the import of `Learner`.
        return isinstance(target, type) and not issubclass(target, StateSpaceModel) and issubclass(target, Learner)

    def build_system(self, option: str | None = None, **overrides: Any) -> Any:
        return self._instantiate_with_settings("data", option, beside=SimulationSettings, overrides=overrides)

    def build_model(self) -> StateSpaceModel:
        section = self._config["model"]
        if self.resolve_target("model") is LinearModel:
            settings = self.parse_section("model", LinearSettings)
            section = section | asdict(settings) | {"dt": settings.dt or 1.0}
        model = _instantiate("model", section)
        require(
            isinstance(model, StateSpaceModel),
            f"model._target_ is {section['_target_']!r}, which is neither a StateSpaceModel nor a Learner",
        )
        return model

    def build_learner(self, stage_runner: StageRunner, option: str | None = None) -> Learner:
        arguments: list[Any] = [stage_runner]
        if self.resolve_target("model", option).recursive:
            arguments.append(self.parse_section("estimator", EstimatorSettings))
        return self._instantiate_with_settings("model", option, *arguments)

    def build_callbacks(self) -> list[Callback]:
        callbacks = []
        for name, section in (self._config.get("callbacks") or {}).items():
            if section is None:
                continue
            key = f"callbacks.{name}"
            require(isinstance(section, dict) and "_target_" in section, f"{key}._target_ is not set")
            callback = _instantiate(key, section)
            require(
                isinstance(callback, Callback),
                f"{key}._target_ is {section['_target_']!r}, which is not a pytorch_lightning.Callback",
            )
            callbacks.append(callback)
        return callbacks

    def build_filter(self, model: StateSpaceModel, option: str | None = None, **overrides: Any) -> Filter:
        return self._instantiate_with_settings("filter", option, model, overrides=overrides)

    def _instantiate_with_settings(
        self,
        group: str,
        option: str | None,
        *arguments: Any,
        beside: type | None = None,
        overrides: ConfigSection | None = None,
    ) -> Any:
        """Instantiate a class that declares its keyword arguments as a `Settings` dataclass."""
        section = self._get_section(group, option)
        require("_target_" in section, f"{group}._target_ is not set" + (f" in {group}={option}" if option else ""))
        settings = parse_settings(_import_target(section["_target_"]).Settings, section, f"{group}.", beside=beside)
        return _instantiate(group, {"_target_": section["_target_"]} | vars(settings) | (overrides or {}), *arguments)

    def _get_section(self, group: str, option: str | None) -> ConfigSection:
        """Return the job's section of `group`, or that of `option` with the settings that the user changed."""
        section = self._config[group]
        if option is None:
            return section
        runtime = HydraConfig.get().runtime
        search_path = tuple(source.path for source in runtime.config_sources)
        option_section = _compose_option(group, option, search_path)
        default_section = _compose_option(group, runtime.choices[group], search_path)
        shared_keys = (section.keys() & option_section.keys()) - {"_target_"}
        return option_section | {key: section[key] for key in shared_keys if section[key] != default_section.get(key)}


@cache
def _compose_option(group: str, option: str, search_path: tuple[str, ...]) -> ConfigSection:
    """Return the section of `group=option`. The jobs of a sweep share it, and `search_path` keys the cache."""
    try:
        config = hydra.compose("config", [f"{group}={option}"])
    except MissingConfigException as error:
        choices = ", ".join(error.options or [])
        raise LatentDriftError(f"the {group} group has no option {option!r}; choose from {choices}") from error
    section: Any = OmegaConf.to_container(config[group])
    return section


def _import_target(target: str) -> Any:
    """Return the class or function that `target` names, without calling it."""
    return _instantiate("_target_", {"_target_": target, "_partial_": True}).func


def _instantiate(key: str, section: ConfigSection, *arguments: Any) -> Any:
    """Call `hydra.utils.instantiate`, and raise the original error in place of Hydra's wrapper."""
    try:
        return hydra.utils.instantiate(section, *arguments, _convert_="object")
    except InstantiationException as error:
        match cause := error.__cause__:
            case None:
                raise LatentDriftError(f"{key}: {str(error).splitlines()[0]}") from error
            case ImportError() | TypeError() | ValueError() if not isinstance(cause, LatentDriftError):
                reason = " ".join(str(cause).split())
                raise LatentDriftError(f"{section['_target_']!r} cannot be instantiated: {reason}") from error
            case _:
                raise cause from None

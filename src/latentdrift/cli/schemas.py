"""Provide each dataclass in `settings` to Hydra as `/settings/<class name>`, for the defaults lists of YAML files.

A job uses few of them, so they are built on demand. Hydra's `ConfigStore` would build and copy all in every process.
"""

import builtins
import importlib
import pkgutil
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, override

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from latentdrift import settings

_GROUP = "settings"


def register_schemas() -> None:
    Plugins.instance().register(_SettingsSource)
    Plugins.instance().register(_SettingsSearchPath)


@cache
def find_settings_classes() -> dict[str, Any]:
    """Return the dataclasses by name."""
    module_names = (f"{settings.__name__}.{info.name}" for info in pkgutil.iter_modules(settings.__path__))
    return {
        member.__name__: member
        for module in map(importlib.import_module, module_names)
        for member in vars(module).values()
        if isinstance(member, type) and is_dataclass(member) and member.__module__ == module.__name__
    }


def create_open_schema(settings_class: Any) -> DictConfig:
    """Return the typed fields of `settings_class` in an untyped container.

    Hydra checks each field's type at composition. Unlike a closed structured configuration, the container can be
    merged with a second dataclass and with the keys that a user's subclass adds; `parse_settings` checks those keys.
    """
    closed_schema = OmegaConf.structured(settings_class)
    nodes = {}
    for field in fields(settings_class):
        node = closed_schema._get_node(field.name)  # indexing would return the value without its type
        nested_class = OmegaConf.get_type(node) if isinstance(node, DictConfig) else None
        nodes[field.name] = create_open_schema(nested_class) if is_dataclass(nested_class) else node
    return DictConfig(nodes)


SCHEMA_FACTORY: ContextVar[Callable[[Any], DictConfig]] = ContextVar("schema_factory", default=create_open_schema)


class _SettingsSource(ConfigSource):
    @staticmethod
    @override
    def scheme() -> str:
        return "dataclass"

    @override
    def available(self) -> bool:
        return True

    @override
    def is_group(self, config_path: str) -> bool:
        return config_path.rstrip("/") in ("", _GROUP)

    @override
    def is_config(self, config_path: str) -> bool:
        return _find_class(config_path) is not None

    @override
    def load_config(self, config_path: str) -> ConfigResult:
        schema = SCHEMA_FACTORY.get()(_find_class(config_path))
        return ConfigResult(self.provider, self.full_path(), schema, {"package": None})

    @override
    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        """The group itself is not listed, since `--help` would offer it as a choice."""
        is_listed = config_path.rstrip("/") == _GROUP and results_filter is not ObjectType.GROUP
        return sorted(find_settings_classes()) if is_listed else []


class _SettingsSearchPath(SearchPathPlugin):
    @override
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("latentdrift", f"{_SettingsSource.scheme()}://{settings.__name__}")


def _find_class(config_path: str) -> Any:
    group, _, name = config_path.removesuffix(".yaml").rpartition("/")
    return find_settings_classes().get(name) if group == _GROUP else None

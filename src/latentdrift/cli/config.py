"""Parse Hydra configurations into the dataclasses in `settings`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from latentdrift.cli.schemas import create_open_schema, find_settings_classes
from latentdrift.errors import LatentDriftError, require

_PACKAGED_CONF = Path(__file__).parents[1] / "conf"
CONF = _PACKAGED_CONF if _PACKAGED_CONF.is_dir() else Path(__file__).parents[3] / "conf"


def parse_settings[S](
    settings_class: type[S], section: Mapping[str, Any], prefix: str, *, beside: type | None = None
) -> S:
    """Return `section` as an instance of `settings_class`, rejecting unknown keys and values of the wrong type.

    `prefix` precedes each key in error messages. The fields of the dataclass `beside` are accepted and ignored.
    """
    field_names = _get_field_names(settings_class)
    ignored_names = {"_target_"} | (_get_field_names(beside) if beside else set())
    schema = OmegaConf.structured(settings_class)
    OmegaConf.set_readonly(schema, False)
    for key, value in section.items():
        if key not in field_names:
            require(key in ignored_names, f"unknown setting {prefix}{key}")
            continue
        if isinstance(value, Mapping) and is_dataclass(field_type := OmegaConf.get_type(schema, key)):
            value = parse_settings(cast(type, field_type), value, f"{prefix}{key}.")
        try:
            schema[key] = value
        except OmegaConfBaseException as error:
            raise LatentDriftError(f"{prefix}{key} cannot be {value!r}: {str(error).splitlines()[0]}") from None
    return cast(S, OmegaConf.to_object(schema))


def _get_field_names(settings_class: Any) -> set[str]:
    return {field.name for field in fields(settings_class)}


def describe_type_error(error: BaseException) -> str | None:
    """Return one line that names the key and the value if Hydra raised `error` for a mistyped setting."""
    cause = error.__cause__ or error.__context__
    if not isinstance(cause, OmegaConfBaseException) or not cause.full_key or cause.value is None:
        return None
    return f"{cause.full_key} cannot be {cause.value!r}: {str(cause).splitlines()[0]}"


def list_setting_names() -> list[str]:
    """Return the dotted name of every setting of the built-in configurations."""
    names: list[str] = []
    for path in CONF.rglob("*.yaml"):
        group_prefix = "" if path.parent == CONF else f"{path.parent.name}."
        for class_name, package in re.findall(r"settings/(\w+)@(\w+)", path.read_text(encoding="utf-8")):
            prefix = group_prefix if package.startswith("_") else f"{package}."
            schema = create_open_schema(find_settings_classes()[class_name])
            names += _iterate_dotted_names(schema, prefix)
    return names


def _iterate_dotted_names(schema: DictConfig, prefix: str) -> Iterator[str]:
    for key, value in schema.items():
        if isinstance(value, DictConfig):
            yield from _iterate_dotted_names(value, f"{prefix}{key!s}.")
        else:
            yield f"{prefix}{key!s}"

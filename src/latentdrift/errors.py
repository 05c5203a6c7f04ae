"""The one exception that users are meant to read."""

from collections.abc import Collection


class LatentDriftError(ValueError):
    """Bad input or a failed computation. The message is one line that names the cause."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise LatentDriftError(message)


def require_choice(setting: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{setting} is {value!r}; choose one of {', '.join(choices)}")


def require_between(setting: str, value: float | None, low: float, high: float = float("inf")) -> None:
    """Check a setting against inclusive bounds. None stands for an automatic choice and passes."""
    bounds = f"at least {low:,}" if high == float("inf") else f"between {low:,} and {high:,}"
    require(value is None or low <= value <= high, f"{setting} is {value}; it must be {bounds}")


def require_positive(setting: str, value: float | None) -> None:
    require(value is None or 0 < value < float("inf"), f"{setting} is {value}; it must be positive")

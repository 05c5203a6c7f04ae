"""Settings of the experiment logger, `logger.*`."""

from dataclasses import dataclass, field

from latentdrift.errors import require_choice, require_positive

DEFAULT_PROJECT = "latentdrift"


@dataclass
class WandbSettings:
    project: str | None = None  # None is WANDB_PROJECT, or else `latentdrift`
    entity: str | None = None
    mode: str = "auto"  # `auto` is WANDB_MODE, or else online; `online` needs a login, and is offline without one
    tags: list[str] = field(default_factory=list)  # added to WANDB_TAGS
    upload_data: bool = False  # result tables, and figures that show data rows
    upload_checkpoint: bool = False
    timeout: float = 15.0  # the maximum total delay of a job, in seconds, if the server does not respond

    def __post_init__(self) -> None:
        require_choice("logger.mode", self.mode, ("auto", "online", "offline"))
        require_positive("logger.timeout", self.timeout)

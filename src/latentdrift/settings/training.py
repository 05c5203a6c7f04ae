"""Settings of training, `trainer.*`, and of `model=mlp`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from latentdrift import limits
from latentdrift.errors import require, require_between, require_choice, require_positive


@dataclass
class TrainerSettings:
    max_epochs: int = 150  # of each stage
    max_steps: int | None = None  # of each stage
    patience: int = 10  # epochs without a lower validation loss before a stage stops
    learning_rate: float = 0.01  # of the stages that use Adam
    batch_size: int = 256
    refit: bool = True  # after validating on a short log, train again on all its rows
    resume: bool = True  # continue an interrupted run in the same output directory
    accelerator: str = "cpu"  # `auto` is `cuda` if available, and otherwise `cpu`
    enable_progress_bar: bool = True

    def __post_init__(self) -> None:
        for name in ("max_epochs", "max_steps", "patience", "learning_rate", "batch_size"):
            require_positive(f"trainer.{name}", getattr(self, name))
        require_choice("trainer.accelerator", self.accelerator, ("cpu", "cuda", "gpu", "auto"))


@dataclass
class NeuralSettings:
    """None means that the value is selected from the data."""

    hidden: list[int] | None = None  # the widths of the drift's hidden layers
    decoder_hidden: list[int] | None = None  # [] is a linear decoder
    activation: str = "silu"
    integrator: str = "euler"  # rk4 requires known states
    diffusion: str = "auto"  # `state` learns G(x), `constant` a diagonal Q, `auto` whichever validates better
    process_noise: list[float] | None = None  # the diagonal of Q, which is then not learned
    latent_size: int | None = None  # the state dimension, if the states are not known
    lags: int | None = None  # past rows that the encoder reads
    horizon: int | None = None  # rows of the free run in the training loss
    members: int | None = None  # the size of the ensemble that is distilled into one model
    feedthrough: Any = "auto"  # whether inputs act on the outputs of their own row: auto, true or false
    input_delay: Any = "auto"  # the dead time in rows: auto, one number, or a number for some inputs, as in {u:40}

    def __post_init__(self) -> None:
        require(
            self.feedthrough == "auto" or isinstance(self.feedthrough, bool),
            f"model.feedthrough is {self.feedthrough!r}; expected auto, true or false",
        )
        if self.input_delay != "auto":
            for delay in self.input_delay.values() if isinstance(self.input_delay, Mapping) else [self.input_delay]:
                require(type(delay) is int, f"model.input_delay has {delay!r}; expected auto, or rows as in {{u:40}}")
                require_between("model.input_delay", delay, 0, limits.LATENT_SIZE)
        require_choice("model.activation", self.activation, ("silu", "tanh"))
        require_choice("model.integrator", self.integrator, ("euler", "rk4"))
        require_choice("model.diffusion", self.diffusion, ("auto", "state", "constant"))
        require_between("model.latent_size", self.latent_size, 1, limits.LATENT_SIZE)
        for name in ("lags", "horizon", "members"):
            require_between(f"model.{name}", getattr(self, name), 1, limits.WINDOW)
        for name in ("hidden", "decoder_hidden"):
            for width in getattr(self, name) or []:
                require_between(f"a width in model.{name}", width, 1, limits.WIDTH)
        for variance in self.process_noise or []:
            require_between("an entry of model.process_noise", variance, 0)

    @property
    def has_fixed_state_count(self) -> bool:
        return bool(self.latent_size) or self.process_noise is not None

    @property
    def has_requested_model(self) -> bool:
        """Whether the settings determine the size or the noise, so that no other kind of model may be saved."""
        has_requested_size = self.latent_size or self.hidden or self.decoder_hidden
        return bool(has_requested_size or self.process_noise is not None or self.diffusion == "state")

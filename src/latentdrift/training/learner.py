"""The interface between the tasks and a training method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from latentdrift.models.base import StateSpaceModel
from latentdrift.series import Series
from latentdrift.training.stages import StageRunner


class Learner(ABC):
    """Users subclass it, so its attribute names are public."""

    Settings: ClassVar[type]  # the dataclass of the `model.*` settings
    recursive: ClassVar[bool] = False  # whether the constructor takes the `estimator` settings
    provisional = False  # set before `fit` if `refit` will follow, so that `fit` may train a cheaper model
    needs_refit = False  # set by `fit`: true if `refit` should follow even on a long log
    latent = True  # set by `fit`: false if the model's states are the series' state columns
    has_sensor_noise = True  # set by `fit` or `refit`: false if the model does not separate that from other noise
    summary = ""  # set by `fit`: a description of the selected model, for the report
    warnings: Sequence[str] = ()  # set by `fit` or `refit`: what the user should know before trusting the model

    def __init__(self, session: StageRunner | None = None, **settings: Any) -> None:
        self.session = session or StageRunner()
        self.settings = self.Settings(**settings)

    @abstractmethod
    def fit(self, train: Series, validation: Series) -> StateSpaceModel:
        """Train on `train`, with the hyperparameters selected on `validation`."""

    def refit(self, series: Series) -> StateSpaceModel | None:
        """Train on `series` with the hyperparameters that `fit` selected. None keeps the model from `fit`."""
        return None

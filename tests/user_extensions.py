"""A user's module, whose classes the tests select through `_target_`."""

import time
from dataclasses import dataclass, field

import pytorch_lightning as pl

import latentdrift as ld
from latentdrift.reporting.result import Result, Section
from latentdrift.training.learner import Learner


class LossRecorder(pl.Callback):
    """Appends each epoch's validation loss to a file."""

    def __init__(self, path):
        self.path = path

    def on_train_epoch_end(self, trainer, pl_module):
        if "val/loss" in trainer.callback_metrics:
            with open(self.path, "a") as file:
                print(float(trainer.callback_metrics["val/loss"]), file=file)


@dataclass(frozen=True)
class NoiseSettings:
    sensor: float = 0.01


@dataclass
class OracleSettings:
    latent: bool = False
    fit_seconds: float = 0.0
    noise: NoiseSettings = field(default_factory=NoiseSettings)


class OracleLearner(Learner):
    """Returns the true Lorenz-96 system, and uses no training stage."""

    Settings = OracleSettings

    def fit(self, train, validation):
        time.sleep(self.settings.fit_seconds)
        self.latent = self.settings.latent
        return ld.Lorenz96(sensor_noise=self.settings.noise.sensor)


@dataclass
class CountSettings:
    offset: int = 0


def count_rows(job):
    """A task that uses the documented methods of `Job`."""
    settings = job.section("task", CountSettings)
    checkpoint, series = job.model_and_data()
    estimate = ld.run_filter(job.filter(checkpoint.model, series), series, job.generator("filter"))
    metrics = {"row_count": len(estimate.mean) + settings.offset, "state_count": job.system.size}
    return Result("Row count", None, metrics, sections=[Section("Simulated rows", str(len(job.simulate("other"))))])

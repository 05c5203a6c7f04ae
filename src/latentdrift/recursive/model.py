"""`model=recursive_ssm` and its baselines."""

import copy

import numpy as np
import torch
from torch import Tensor

from latentdrift.distributions import Gaussian
from latentdrift.models.base import StateSpaceModel
from latentdrift.recursive.autoencoder import Autoencoder
from latentdrift.recursive.design import decode_design, encode_design
from latentdrift.recursive.supervisor import decode_calibration, encode_calibration
from latentdrift.recursive.tracker import Tracker
from latentdrift.series import Series
from latentdrift.storage.formats import Payload


class RecursiveModel(StateSpaceModel):
    """Holds a tracker's state after training. Under a filter it is a fixed model of the window's newest row."""

    discrete = has_stationary_prior = pure = is_trace_tested = True
    kernel_shrinkage = 0.7
    A: Tensor
    B: Tensor
    offset: Tensor
    Q: Tensor
    basis: Tensor
    feature_mean: Tensor
    state_variances: Tensor
    output_mean: Tensor
    output_scale: Tensor
    sensor_variance: Tensor

    def __init__(
        self,
        dt: float,
        autoencoder: Payload,
        design: Payload,
        channel_mean: np.ndarray,
        channel_scale: np.ndarray,
        reconstruction_variance: np.ndarray,
        tracker_state: Payload,
        calibration: Payload | None,
        input_correction: np.ndarray | float = 0.0,
    ) -> None:
        """`channel_mean` and `channel_scale` [M + U] standardise the outputs and the inputs.

        `reconstruction_variance` [M] is the variance of the standardised outputs that the states do not represent.
        `calibration` is None in a model from format version 1. `input_correction` [r, U] is added to the fixed B.
        """
        super().__init__(autoencoder["input_count"], dt)
        self.autoencoder = Autoencoder(**autoencoder)
        self.design = decode_design(design)
        self.channel_mean = channel_mean
        self.channel_scale = channel_scale
        self._reconstruction_variance = reconstruction_variance
        self._tracker_state = tracker_state
        self._input_correction = input_correction
        self.calibration = None if calibration is None else decode_calibration(calibration)

        tracker = self.create_tracker()
        fit, noise_variance = tracker.fit, tracker.noise_variance
        if self.design.predict_from == "encoder":  # a window's features contain its noise, so Q includes that noise
            noise_variance = tracker.sensor_noise.min_variance + 1e-3 * noise_variance
        output_mean, input_mean = np.split(channel_mean, [self.autoencoder.output_count])
        output_scale, input_scale = np.split(channel_scale, [self.autoencoder.output_count])
        B = (fit.B + input_correction) / input_scale
        buffers = {
            "A": fit.A,
            "B": B,
            "offset": fit.offset - B @ input_mean,
            "Q": fit.Q,
            "basis": fit.basis,
            "feature_mean": fit.mean,
            "state_variances": fit.variances,
            "output_mean": output_mean,
            "output_scale": output_scale,
            "sensor_variance": (noise_variance + reconstruction_variance) * output_scale**2,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values.copy()))
        self.double()

    @property
    def arguments(self) -> Payload:
        return {
            "dt": self.dt,
            "autoencoder": self.autoencoder.arguments,
            "design": encode_design(self.design),
            "channel_mean": self.channel_mean,
            "channel_scale": self.channel_scale,
            "reconstruction_variance": self._reconstruction_variance,
            "tracker_state": self._tracker_state,
            "input_correction": self._input_correction,
            "calibration": None if self.calibration is None else encode_calibration(self.calibration),
        }

    def create_tracker(self) -> Tracker:
        """Return a new tracker in the state after training."""
        tracker = Tracker(self.autoencoder, self.design)
        tracker.restore_state(copy.deepcopy(self._tracker_state))
        return tracker

    def set_input_moments(self, series: Series) -> None:
        """Give the tracker the same moments as the filters, in standardised units."""
        super().set_input_moments(series)
        tracker = self.create_tracker()
        input_scale = self.channel_scale[self.autoencoder.output_count :]
        _, variance, mean_squared_change = self.input_moments.numpy(force=True)
        tracker.input_hold.variance = variance / input_scale**2
        tracker.input_hold.mean_squared_change = mean_squared_change / input_scale**2
        self._tracker_state = tracker.encode_state()

    def transition(self, x: Tensor, u: Tensor, dt: Tensor) -> Gaussian:
        return Gaussian(x @ self.A.T + (u @ self.B.T + self.offset), covariance=self.Q)

    def decode(self, x: Tensor, u: Tensor) -> Tensor:
        window = self.autoencoder.decoder(x @ self.basis.T + self.feature_mean)
        return window[..., : self.autoencoder.output_count] * self.output_scale + self.output_mean

    def sensor_matrix(self) -> Tensor | None:
        if not self.autoencoder.is_linear:
            return None
        newest_row_matrix = self.autoencoder.decoder.matrix[: self.autoencoder.output_count]
        return self.output_scale[:, None] * newest_row_matrix @ self.basis

    def sensor_noise(self) -> Tensor:
        return self.sensor_variance

    def prior(self) -> Gaussian:
        return Gaussian(torch.zeros_like(self.offset), self.state_variances)

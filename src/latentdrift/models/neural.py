"""The learned model, `model=mlp`."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from latentdrift.backend import is_known_equal, matvec
from latentdrift.distributions import Gaussian
from latentdrift.models.base import StateSpaceModel
from latentdrift.models.delay import DelayLine
from latentdrift.models.fractional_step import STEP_POLYNOMIAL_DEGREE, NonlinearCorrection, evaluate_step_polynomial
from latentdrift.models.model_error import ModelError
from latentdrift.ops.calculus import step_runge_kutta
from latentdrift.ops.network import Network, concatenate_inputs

_MAX_LOG_VARIANCE_FACTOR = 4.0  # bounds G(x)² relative to `process_variance`, even far from the data


class NeuralModel(StateSpaceModel):
    """`dx = f(x, u) dt + G(x) dW` with a diagonal G, and `y = h(x, u) + N(0, R)`.

    The state is the `states` learned ones, then those of the delay line, then any disturbances, which are linear. With
    `taps`, which are pairs of an input's index and a delay, the networks read those in place of the inputs.
    """

    has_stationary_prior = has_fast_model_step = pure = is_trace_tested = True
    process_variance: Tensor  # per unit of time
    sensor_variance: Tensor
    sensor_correlation: Tensor | None  # [M, M]
    saturation: Tensor  # [2, M], each sensor's lower and upper limit
    bounds: Tensor  # [2, D], a wide box around the training states, which limits extrapolation
    # [2, K, D]: vectors from the box's centre, beyond whose ends the dynamics are constant, and their dual basis.
    integrator_axes: Tensor | None
    prior_mean: Tensor
    prior_covariance: Tensor
    disturbance_drift: Tensor  # [states + K, K], the K disturbances' effect on the learned states' rates and their own
    disturbance_matrix: Tensor  # [M, K], their effect on the outputs
    disturbance_forcing: Tensor | None  # [K, states + taps], the effect of the drift's centred inputs on their rates
    step_coefficients: Tensor  # [STEP_POLYNOMIAL_DEGREE, states, states], if the integrator is `exponential`

    def __init__(
        self,
        states: int,
        outputs: int,
        inputs: int = 0,
        dt: float = 1.0,
        *,
        hidden: Sequence[int] = (),
        decoder_hidden: Sequence[int] = (),
        diffusion_hidden: Sequence[int] = (),
        activation: str = "silu",
        integrator: str = "euler",
        bounded: bool = False,
        kernel_shrinkage: float = 0.0,
        taps: Sequence[Sequence[int]] = (),
        parameter_draw_count: int | None = None,
        disturbance_count: int = 0,
        drift_periods: Sequence[float] = (),
        decoder_periods: Sequence[float] = (),
        has_nonlinear_correction: bool = False,
        held_step_count: int = 0,
        horizon_bin_count: int = 5,
        has_disturbance_forcing: bool = False,
        has_sensor_correlation: bool = False,
        integrator_count: int = 0,
    ) -> None:
        super().__init__(inputs, dt)
        self.integrator, self.bounded, self.kernel_shrinkage = integrator, bounded, kernel_shrinkage
        self.learned_state_count, self.delay_line = states, DelayLine.build_from_taps(taps, inputs)
        self.drifting_state_count = states  # an offset on a disturbance state would integrate twice
        self.disturbance_count, self._disturbance_start = disturbance_count, states + sum(self.delay_line.lengths)
        point_size, total_state_count = states + (len(taps) or inputs), self._disturbance_start + disturbance_count
        self.drift = Network(point_size, hidden, states, activation, drift_periods)
        self.decoder = Network(point_size, decoder_hidden, outputs, activation, decoder_periods)
        self.diffusion = (
            Network(states, diffusion_hidden, states, activation, drift_periods) if diffusion_hidden else None
        )
        self.nonlinear_correction = NonlinearCorrection(states) if has_nonlinear_correction else None
        self.held_step_count = held_step_count
        self.model_error: ModelError | None = None
        if parameter_draw_count is not None:
            parameter_count = sum(parameter.numel() for parameter in self.get_mean_parameters().values())
            self.model_error = ModelError(parameter_draw_count, parameter_count, outputs, horizon_bin_count)
        self.register_buffer("process_variance", torch.ones(total_state_count))
        self.register_buffer("sensor_variance", torch.ones(outputs))
        for name, size in (("saturation", outputs), ("bounds", states)):
            self.register_buffer(name, torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, size))
        self.register_buffer("integrator_axes", torch.zeros(2, integrator_count, states) if integrator_count else None)
        self.register_buffer("prior_mean", torch.zeros(total_state_count))
        self.register_buffer("prior_covariance", torch.eye(total_state_count))
        if disturbance_count:
            self.register_buffer("disturbance_drift", torch.zeros(states + disturbance_count, disturbance_count))
            self.register_buffer("disturbance_matrix", torch.zeros(outputs, disturbance_count))
        forcing = torch.zeros(disturbance_count, point_size) if has_disturbance_forcing else None
        self.register_buffer("disturbance_forcing", forcing)
        self.register_buffer("sensor_correlation", torch.eye(outputs) if has_sensor_correlation else None)
        if integrator == "exponential":
            self.register_buffer("step_coefficients", torch.zeros(STEP_POLYNOMIAL_DEGREE, states, states))

    @property
    def arguments(self) -> dict[str, object]:
        return {
            "states": self.learned_state_count,
            "outputs": len(self.sensor_variance),
            "inputs": self.inputs,
            "dt": self.dt,
            "hidden": self.drift.hidden,
            "decoder_hidden": self.decoder.hidden,
            "diffusion_hidden": [] if self.diffusion is None else self.diffusion.hidden,
            "activation": self.drift.activation,
            "integrator": self.integrator,
            "bounded": self.bounded,
            "drift_periods": self.drift.periods,
            "decoder_periods": self.decoder.periods,
            "kernel_shrinkage": self.kernel_shrinkage,
            "taps": [list(tap) for tap in self.delay_line.taps],
            "parameter_draw_count": None if self.model_error is None else len(self.model_error.parameter_deviations),
            "disturbance_count": self.disturbance_count,
            "has_disturbance_forcing": self.disturbance_forcing is not None,
            "has_sensor_correlation": self.sensor_correlation is not None,
            "integrator_count": 0 if self.integrator_axes is None else self.integrator_axes.shape[1],
            "has_nonlinear_correction": self.nonlinear_correction is not None,
            "held_step_count": self.held_step_count,
            "horizon_bin_count": 0 if self.model_error is None else len(self.model_error.band_scales),
        }

    @property
    def undelayed_state_indices(self) -> list[int]:
        """The indices of the learned states and of the disturbances."""
        return [*range(self.learned_state_count), *range(self._disturbance_start, len(self.prior_mean))]

    @property
    def offset_count(self) -> int:
        """The number of the last disturbances that are offsets."""
        return 0 if self.model_error is None else int(self.model_error.offset_count)

    def get_mean_parameters(self) -> dict[str, Tensor]:
        """Return the drift's and the decoder's parameters by name, in the order of `model_error`."""
        return dict([*self.drift.named_parameters("drift"), *self.decoder.named_parameters("decoder")])

    def append_disturbances(
        self, drift: Tensor, output_matrix: Tensor, variances: Tensor, prior_covariance: Tensor
    ) -> NeuralModel:
        """Return a float64 copy with more disturbances. `drift` and `variances` are for one model step.

        `drift` and `output_matrix` are the new columns of `disturbance_drift` and `disturbance_matrix`.
        """
        count, drift = len(variances), drift / self.dt
        if self.disturbance_count:
            drift = torch.cat([pad(self.disturbance_drift, (0, 0, 0, count)), drift], 1)
            output_matrix = torch.cat([self.disturbance_matrix, output_matrix], 1)
        buffers = {
            "disturbance_drift": drift,
            "disturbance_matrix": output_matrix,
            "process_variance": torch.cat([self.process_variance, variances / self.dt]),
            "prior_mean": pad(self.prior_mean, (0, count)),
            "prior_covariance": torch.block_diag(self.prior_covariance, prior_covariance),
        }
        if self.disturbance_forcing is not None:
            buffers["disturbance_forcing"] = pad(self.disturbance_forcing, (0, 0, 0, count))
        extended = NeuralModel(**self.arguments | {"disturbance_count": drift.shape[1]}).double()  # type: ignore[arg-type]
        extended.load_state_dict(self.state_dict() | buffers)
        return extended

    def remove_offsets(self) -> NeuralModel:
        """Return a copy without the last `offset_count` states, of which there must be at least one."""
        model, kept = copy.deepcopy(self), slice(-self.offset_count)
        assert model.model_error is not None
        model.disturbance_count -= self.offset_count
        model.model_error.offset_count.zero_()
        indices: dict[str, tuple] = dict.fromkeys(["process_variance", "prior_mean", "disturbance_forcing"], (kept,))
        indices |= dict.fromkeys(["disturbance_drift", "prior_covariance"], (kept, kept))
        for name, index in (indices | {"disturbance_matrix": (..., kept)}).items():
            if (buffer := getattr(model, name)) is not None:
                setattr(model, name, buffer[index].clone())
        return model

    def remove_delay_line(self) -> NeuralModel:
        """Return a copy whose inputs are the taps."""
        model, kept = copy.deepcopy(self), self.undelayed_state_indices
        model.inputs = len(self.delay_line.taps)
        model.input_moments = self.input_moments[:, [tap.input_index for tap in self.delay_line.taps]]
        model.delay_line = DelayLine.build_from_taps((), model.inputs)
        model._disturbance_start = self.learned_state_count
        model.process_variance, model.prior_mean = self.process_variance[kept], self.prior_mean[kept]
        model.prior_covariance = self.prior_covariance[kept][:, kept]
        return model

    def restrict_offsets_to_outputs(self) -> NeuralModel:
        """Return a copy whose offsets do not act on the other states."""
        model = copy.deepcopy(self)
        model.disturbance_drift[: -self.offset_count, -self.offset_count :] = 0
        return model

    def advance(self, x: Tensor, u: Tensor, dt: Tensor) -> Tensor:
        """Return the next learned states, from those states and the inputs that the networks read."""

        def compute_rate(point: Tensor) -> Tensor:
            return self.drift(concatenate_inputs(point, u))

        if self.integrator == "rk4":
            return step_runge_kutta(compute_rate, x, dt)
        rate = compute_rate(x)
        if self.integrator == "euler" or is_known_equal(dt, self.dt):
            return x + dt * rate
        mean_rate = rate + matvec(evaluate_step_polynomial(self.step_coefficients, dt / self.dt), rate)
        if self.nonlinear_correction is not None:
            mean_rate = mean_rate + self.nonlinear_correction(compute_rate, x, rate, self.dt, dt / self.dt)
        return x + dt * mean_rate

    def transition(self, x: Tensor, u: Tensor, dt: Tensor) -> Gaussian:
        learned_states, tapped_inputs = x[..., : self.learned_state_count], u
        if self.delay_line.taps:
            step_ratio = None if is_known_equal(dt, self.dt) else dt / self.dt
            delay_states, tapped_inputs = self.delay_line.shift_states(self._get_delay_states(x), u, step_ratio)
        limited_states, excess = learned_states, None
        if self.integrator_axes is not None:
            excess = self._compute_integrator_excess(learned_states, self.integrator_axes)
            limited_states = learned_states - excess
        mean, variance = self.advance(limited_states, tapped_inputs, dt), self.process_variance * dt
        if self.disturbance_count:
            disturbances = x[..., self._disturbance_start :]
            changes = dt * linear(disturbances, self.disturbance_drift)
            mean = mean + changes[..., : self.learned_state_count]
        mean = mean.clamp(*self.bounds) if self.bounded else mean
        means = [mean if excess is None else mean + excess]
        if self.delay_line.taps:
            means.append(delay_states)
        if self.disturbance_count:
            means.append(disturbances + changes[..., self.learned_state_count :])
        if self.disturbance_forcing is not None:
            points = concatenate_inputs(learned_states, tapped_inputs) - self.drift.input_mean
            means[-1] = means[-1] + dt * linear(points, self.disturbance_forcing)
        if self.diffusion is not None:
            factor = compute_variance_factor(self.diffusion(limited_states))
            variance = torch.cat([factor, torch.ones_like(x[..., self.learned_state_count :])], -1) * variance
        return Gaussian(torch.cat(means, -1), variance)

    def decode(self, x: Tensor, u: Tensor) -> Tensor:
        outputs = self.decoder(concatenate_inputs(*self.read_network_inputs(x, u)))
        if self.disturbance_count:
            return outputs + linear(x[..., self._disturbance_start :], self.disturbance_matrix)
        return outputs

    def read_network_inputs(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the learned states, and the inputs that the networks read."""
        tapped_inputs = self.delay_line.read_taps(self._get_delay_states(x), u) if self.delay_line.taps else u
        return x[..., : self.learned_state_count], tapped_inputs

    def sensor_matrix(self) -> Tensor | None:
        if self.decoder.hidden:
            return None
        identity = torch.eye(len(self.prior_mean)).to(self.prior_mean)[None]
        points = concatenate_inputs(*self.read_network_inputs(identity, identity.new_zeros(1, 1, self.inputs)))
        matrix = self.decoder.compute_linear_map() @ points[0].T
        if self.disturbance_count:
            return matrix + self.disturbance_matrix @ identity[0, self._disturbance_start :]
        return matrix

    def sensor_range(self) -> Tensor | None:
        return self.saturation if self.saturation.isfinite().any() else None

    def sensor_noise(self) -> Tensor:
        if self.sensor_correlation is None:
            return self.sensor_variance
        return self.sensor_correlation * torch.outer(self.sensor_variance, self.sensor_variance).sqrt()

    def prior(self) -> Gaussian:
        return Gaussian(self.prior_mean, covariance=self.prior_covariance)

    def _compute_integrator_excess(self, x: Tensor, axes: Tensor) -> Tensor:
        """Return the part of the learned states that lies beyond the ends of `axes`."""
        coordinates = linear(x - self.bounds.mean(0), axes[1])
        return linear(coordinates - coordinates.clamp(-1, 1), axes[0].T)

    def _get_delay_states(self, x: Tensor) -> Tensor:
        return x[..., self.learned_state_count : self._disturbance_start]


def compute_variance_factor(network_output: Tensor) -> Tensor:
    """Map the diffusion network's output to a factor on the process variance."""
    return (_MAX_LOG_VARIANCE_FACTOR * (network_output / _MAX_LOG_VARIANCE_FACTOR).tanh()).exp()

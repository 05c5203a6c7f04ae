"""Parameter sets as run-time inputs, and the gradient of the log-likelihood."""

import copy

import numpy as np
import pytest
import torch
from backends import draw_normal, get_warnings
from conftest import create_generator
from kalman import kalman, random_system, sample
from numpy.testing import assert_allclose

import latentdrift as ld
from latentdrift.models.neural import NeuralModel


class DampedPendulum(ld.StateSpaceModel):
    pure = True

    def __init__(self):
        super().__init__(inputs=1, dt=0.1)
        self.damping = torch.nn.Parameter(torch.tensor(0.3))
        self.log_variances = torch.nn.Parameter(torch.tensor([-5.0, -2, -4]))
        self.register_buffer("initial_angle", torch.tensor([1.0]))
        self.call_count = 0
        self.double()

    def transition(self, x, u, dt):
        self.call_count += 1
        angle, speed = x.unbind(-1)
        rate = torch.stack([speed, u[..., 0] - angle.sin() - self.damping * speed], -1)
        return ld.Gaussian(x + rate * dt, variance=self.log_variances[:2].exp() * dt)

    def decode(self, x, u):
        return x[..., :1].sin()

    def sensor_noise(self):
        return self.log_variances[2:].exp()

    def prior(self):
        mean = torch.cat([self.initial_angle, 0 * self.initial_angle])
        return ld.Gaussian(mean, variance=torch.full_like(mean, 0.1))


def simulate_series(model, trajectory_count=2, row_count=12):
    inputs = np.random.default_rng(0).normal(size=(trajectory_count, row_count, model.inputs))
    series = ld.simulate(model, trajectory_count, row_count, create_generator(), inputs=inputs)
    series.outputs[3], series.inputs[5], series.dt[8] = np.nan, np.nan, 3 * model.dt
    return series.take(slice(-2))


def create_neural_model():
    model = NeuralModel(2, 1, 1, dt=0.1, hidden=[6, 5]).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(0.5 * draw_normal(*weight.shape))
    return model.double()


def draw_parameter_sets(model, names, set_count):
    scales = torch.linspace(0.7, 1.2, set_count, dtype=torch.float64)
    return {name: torch.stack([scale * model.state_dict()[name] for scale in scales]) for name in names}


def copy_with_parameters(model, parameters, index):
    model = copy.deepcopy(model)
    model.load_state_dict({name: values[index] for name, values in parameters.items()}, strict=False)
    return model


@pytest.mark.parametrize("backend", ["numba", "eager"])
@pytest.mark.parametrize("filter_class", [ld.ExtendedKalmanFilter, ld.ConsistentFilter])
@pytest.mark.parametrize(
    ("create_model", "names"),
    [
        (DampedPendulum, ["damping", "log_variances", "initial_angle"]),
        (type("ImpureDampedPendulum", (DampedPendulum,), {"pure": False}), ["damping"]),
        (lambda: ld.LinearModel(**random_system(0)), ["A", "C", "Q", "R", "x0_cov"]),
        (create_neural_model, ["drift.weights.1", "drift.matrix", "decoder.matrix", "sensor_variance"]),
    ],
)
def test_parameter_sets_equal_separate_runs(create_model, names, filter_class, backend, caplog):
    model = create_model()
    series, parameters = simulate_series(model), draw_parameter_sets(model, names, 3)
    estimates = ld.run_parameter_sets(
        filter_class(model, particles=20, backend=backend), series, create_generator(), parameters
    )
    assert not get_warnings(caplog)
    for index in (0, 2):
        filter = filter_class(copy_with_parameters(model, parameters, index), particles=20, backend=backend)
        torch.testing.assert_close(
            estimates[index], ld.run_filter(filter, series, create_generator()), rtol=1e-6, atol=1e-6
        )


def test_new_parameter_values_need_no_new_trace():
    model = DampedPendulum()
    filter, series = ld.ExtendedKalmanFilter(model), simulate_series(model)
    with torch.no_grad():
        few = ld.compute_log_likelihood(filter, series, create_generator(), {"damping": [0.0, 0.63]})
        call_count = model.call_count
        many = ld.compute_log_likelihood(filter, series, create_generator(), {"damping": np.arange(64) / 100})
    assert model.call_count == call_count and model.damping.item() == pytest.approx(0.3)
    assert_allclose(many[[0, -1]], few)
    assert len(many.unique()) == 64


def test_parameter_that_becomes_a_python_number_falls_back(caplog):
    class BranchingDampedPendulum(DampedPendulum):
        def decode(self, x, u):
            return x[..., :1] * (2 if self.damping.item() > 0.3 else 1)

    model, parameters = BranchingDampedPendulum(), {"damping": torch.tensor([0.1, 0.5])}
    series = simulate_series(model)
    estimates = ld.run_parameter_sets(ld.ExtendedKalmanFilter(model), series, create_generator(), parameters)
    assert "converts a declared parameter" in caplog.text
    for index, estimate in enumerate(estimates):
        filter = ld.ExtendedKalmanFilter(copy_with_parameters(model, parameters, index))
        assert_allclose(estimate.mean, ld.run_filter(filter, series, create_generator()).mean)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"mass": [1.0]}, "no parameter or buffer 'mass'"),
        ({"damping": 1.0}, "have shape"),
        ({"damping": [1.0], "initial_angle": [[0.0], [1.0]]}, "different numbers of sets"),
        ({"damping": [0.3, np.nan]}, "parameter set 1 cannot"),
    ],
)
def test_invalid_parameter_sets_are_named(parameters, message):
    with pytest.raises(ld.LatentDriftError, match=message):
        ld.run_parameter_sets(
            ld.ExtendedKalmanFilter(DampedPendulum()), simulate_series(DampedPendulum()), create_generator(), parameters
        )


def test_gradient_reaches_a_list_of_tensors():
    model, damping = DampedPendulum().requires_grad_(False), torch.tensor(0.3, requires_grad=True)
    filter, series = ld.ExtendedKalmanFilter(model), simulate_series(model)
    ld.compute_log_likelihood(filter, series, create_generator(), {"damping": [damping, 0.5]}).sum().backward()
    assert damping.grad != 0


def test_gradient_of_a_linear_model_equals_finite_differences_of_the_kalman_filter():
    system, rng = random_system(0), np.random.default_rng(0)
    y, u = sample(system, 15, 0)
    parameters = {name: torch.tensor(value[None], requires_grad=True) for name, value in system.items()}
    filter = ld.ExtendedKalmanFilter(ld.LinearModel(**system), backend="eager")
    log_likelihood = ld.compute_log_likelihood(filter, ld.Series.from_arrays(y, u), create_generator(), parameters)
    assert log_likelihood.item() == pytest.approx(kalman(system, y, u)[-1])
    log_likelihood.backward()
    for name, value in system.items():
        direction = rng.normal(size=value.shape)
        direction = direction + direction.T if name in ("Q", "R", "x0_cov") else direction
        upper, lower = (kalman(system | {name: value + step * direction}, y, u)[-1] for step in (1e-6, -1e-6))
        assert (parameters[name].grad.numpy() * direction).sum() == pytest.approx((upper - lower) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("pure", [False, True])
def test_gradient_of_a_nonlinear_model_equals_finite_differences(pure):
    model = DampedPendulum()
    model.pure = pure
    filter, series = ld.ExtendedKalmanFilter(model), simulate_series(model)
    ld.compute_log_likelihood(filter, series, create_generator()).backward()
    for name, parameter in model.named_parameters():
        steps = 1e-6 * torch.eye(parameter.numel(), dtype=torch.float64).reshape(-1, *parameter.shape)
        with torch.no_grad():
            values = {name: torch.cat([parameter + steps, parameter - steps])}
            upper, lower = ld.compute_log_likelihood(filter, series, create_generator(), values).chunk(2)
        assert_allclose(parameter.grad.flatten(), (upper - lower) / 2e-6, rtol=1e-5)

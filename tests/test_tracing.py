"""A traced model equals the same model in torch, or falls back to torch with one logged line."""

import operator
import random

import numpy as np
import pytest
import torch
from backends import assert_equals_eager, draw_normal, evaluate_function, get_warnings
from conftest import create_generator
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import latentdrift as ld
from latentdrift.backend import call_traced, compute_value_and_jacobian

UNARY_NAMES = ["exp", "log", "sqrt", "sin", "cos", "tan", "tanh", "sigmoid", "relu", "abs", "sign", "floor", "erf"]
UNARY_NAMES += ["log1p", "expm1", "atan", "ceil", "round", "rsqrt", "reciprocal"]
UNARY_FUNCTIONS = [
    *(getattr(torch, name) for name in UNARY_NAMES),
    functional.silu,
    functional.softplus,
    operator.neg,
    lambda x: x.clamp(min=0).sqrt(),
    lambda x: x.clamp(-1, 0.5),
    lambda x: x.roll(1, -1),
    lambda x: x.flip([-1]),
    lambda x: x.amax(-1, keepdim=True).expand_as(x),
    lambda x: x.mean(-1, keepdim=True) + x.norm(dim=-1, keepdim=True) * x,
    lambda x: x @ torch.tensor([[1.0, 0, 2], [0, -1, 0], [0.5, 0.5, 3]], dtype=x.dtype),
    lambda x: torch.stack(x.unbind(-1)[::-1], -1)[..., [0, 0, 2]],
    lambda x: np.float64(2) * x - 1,
    lambda x: 3 / (1 + x.square()),
    lambda x: 0.5**x,
    lambda x: (x + 1) % 1.5,
    *(lambda x, exponent=exponent: x**exponent for exponent in (0, 2, 3, -1, 0.5, -0.5, 1.7)),
]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BOOLEAN_FUNCTIONS = [operator.and_, operator.or_, operator.add, operator.mul, torch.maximum, lambda a, b: ~a & b]
BINARY_FUNCTIONS = [operator.add, operator.sub, operator.mul, operator.truediv, torch.maximum, torch.minimum]
BINARY_FUNCTIONS += [
    torch.atan2,
    lambda a, b: (a.abs() + 1) ** b,
    lambda a, b: a.clamp(min=b),
    lambda a, b: a.clamp(max=b),
]


def generate_condition(rng, depth):
    if depth and rng.random() < 0.5:
        function, a, b = rng.choice(BOOLEAN_FUNCTIONS), *(generate_condition(rng, depth - 1) for _ in range(2))
        return lambda x: function(a(x), b(x))
    comparison, threshold, shift = rng.choice(COMPARISONS), rng.choice([-1, 0, 0.5]), rng.randrange(3)
    return lambda x: comparison(x.roll(shift, -1), threshold)


def generate_expression(rng, depth):
    if not depth:
        shift = rng.randrange(3)
        return lambda x: x.roll(shift, -1)
    a, b, condition = (
        generate_expression(rng, depth - 1),
        generate_expression(rng, depth - 1),
        generate_condition(rng, 2),
    )
    unary, binary = rng.choice(UNARY_FUNCTIONS), rng.choice(BINARY_FUNCTIONS)
    return rng.choices(
        [
            lambda x: unary(a(x)),
            lambda x: binary(a(x), b(x)),
            lambda x: torch.where(condition(x), a(x), b(x)),
            lambda x: a(x) + condition(x) * b(x).tanh() + condition(x).sum(-1, keepdim=True),
        ],
        [5, 3, 1, 1],
    )[0]


def compute_with_jacobian(backend, function, x):
    def evaluate(_, x):
        return compute_value_and_jacobian(function, x)

    return evaluate_function(
        backend, lambda x, _: evaluate({}, x) if backend == "eager" else call_traced(evaluate, {}, [x]), x
    )


def assert_matches_where_finite(function, x):
    """Where torch gives NaN for 0 × ∞, a trace gives 0. A Jacobian is compared where the value is finite too."""
    (value, jacobian), (expected_value, expected_jacobian) = (
        compute_with_jacobian(backend, function, x) for backend in ("numba", "eager")
    )
    is_finite = expected_value.isfinite()
    assert_allclose(value[is_finite], expected_value[is_finite], rtol=1e-7, atol=1e-9)
    is_compared = expected_jacobian.isfinite() & is_finite.all(-1)[..., None, None]
    assert_allclose(jacobian[is_compared], expected_jacobian[is_compared], rtol=1e-6, atol=1e-8)
    return int(is_compared.sum())


def test_random_expressions_match_torch_in_value_and_jacobian():
    x = draw_normal(2, 40, 3).double()
    x[1] = x[1].abs()
    compared_counts = [
        assert_matches_where_finite(generate_expression(random.Random(seed), 3), x) for seed in range(150)
    ]
    assert np.median(compared_counts) > x.numel()


@pytest.mark.parametrize(
    "function", [*UNARY_FUNCTIONS, *(lambda x, f=f: f(x, x.roll(1, -1)) for f in BINARY_FUNCTIONS)]
)
def test_subgradients_match_torch_at_ties_and_boundaries(function):
    x = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 0.5, 2], dtype=torch.float64)] * 3)[None]
    assert assert_matches_where_finite(function, x) > 0


@pytest.mark.parametrize("function", [torch.isfinite, lambda y: y - y, lambda y: y == y.clone()])
def test_rounding_of_a_scaled_value_cancels_exactly(function):
    x = draw_normal(2, 40, 3)
    x[0, 0] = torch.tensor([np.nan, np.inf, -np.inf])
    assert_equals_eager(lambda x: function(0.7 * x), x, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*UNARY_NAMES, "lgamma"])
def test_elementary_functions_have_small_relative_errors(name, dtype):
    magnitudes = torch.cat([torch.linspace(0.003, 110, 1500), torch.logspace(-37, 5, 300)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([0, 1e-40, torch.inf, -torch.inf, torch.nan])]).to(dtype)
    precision = torch.finfo(dtype)
    absolute_tolerance = 1e3 * precision.eps if name == "lgamma" else precision.tiny
    assert_equals_eager(getattr(torch, name), x[None, :, None], rtol=60 * precision.eps, atol=absolute_tolerance)


class ScalarModel(ld.StateSpaceModel):
    def __init__(self, drift, pure, sensor=lambda x: x):
        super().__init__(inputs=2, dt=0.1)
        self.drift, self.pure, self.sensor, self.process_variance = drift, pure, sensor, 0.05
        self.gain = torch.nn.Parameter(torch.tensor(0.9))
        self.register_buffer("noise", torch.tensor([0.05]))

    def transition(self, x, u, dt):
        return ld.Gaussian(self.drift(self, x, u), variance=self.process_variance * dt)

    def decode(self, x, u):
        return self.sensor(x)

    def sensor_noise(self):
        return self.noise

    def prior(self):
        return ld.Gaussian(torch.ones_like(self.noise), variance=0.3 * torch.ones_like(self.noise))


def compute_means(filter):
    rng = np.random.default_rng(0)
    series = ld.Series.from_arrays(0.4 + 0.2 * rng.normal(size=(2, 12, 1)), rng.normal(size=(2, 12, 2)))
    return ld.run_filter(filter, series, create_generator()).mean


@pytest.mark.parametrize("filter_class", [ld.ConsistentFilter, ld.ExtendedKalmanFilter])
@pytest.mark.parametrize(
    ("drift", "sensor"),
    [
        (lambda m, x, u: 0.5 * x + 0.3 * ((u[..., :1] > 0) + (u[..., 1:] > 0)), lambda x: x),
        (lambda m, x, u: 0.5 * x + (u[..., :1] if torch.is_tensor(u) else 0), lambda x: x),
        (lambda m, x, u: 0.5 * x + u[..., :1] * 1e36 * torch.exp(-83 + 0.1 * x.tanh()), lambda x: x),
        (lambda m, x, u: x + 0.1 * (u[..., :1] - 1 - x.clamp(min=0).sqrt()), lambda x: x + 1),
        (lambda m, x, u: 0.9 * x + 0.1 * u[..., :1], lambda x: x.clamp(min=0).sqrt()),
    ],
)
def test_traced_model_equals_the_eager_one(drift, sensor, filter_class, caplog):
    traced, eager = (
        compute_means(filter_class(ScalarModel(drift, True, sensor), backend=name)) for name in ("numba", "eager")
    )
    assert_allclose(traced, eager, atol=2e-3)
    assert not get_warnings(caplog)


def scale_in_place(model, x, u):
    x *= 0.9
    return x


def branch_and_catch(model, x, u):
    try:
        is_large = bool(u.abs().max() < 0)
    except Exception:
        is_large = True
    return 2 * x if is_large else 0.9 * x


def scale_without_gradient(model, x, u):
    with torch.no_grad():
        constant_part = 0.5 * x
    return constant_part + 0.3 * x


@pytest.mark.parametrize(
    ("drift", "reason"),
    [
        (lambda m, x, u: x - 0.1 * x.sum(1, keepdim=True), "dim=1"),
        (lambda m, x, u: 0.5 * x[:, :1].expand_as(x), "indexing"),
        (lambda m, x, u: (0.9 * x.view(-1, 1)).view(x.shape), "reshaping"),
        (lambda m, x, u: x if (u < 100).any(-1).all() else 2 * x, "all"),
        (lambda m, x, u: torch.add(x, x, alpha=-0.1), "alpha"),
        (lambda m, x, u: torch.vmap(torch.sin)(x), "transition"),
        (lambda m, x, u: (x * torch.tensor(0.9j)).abs(), "transition"),
        (lambda m, x, u: (0.9 * x.double()).float(), "float64"),
        (lambda m, x, u: torch.zeros(x.shape).add_(x), "add_"),
        (scale_in_place, "mul_"),
        (branch_and_catch, "max"),
        (scale_without_gradient, "disagrees"),
    ],
)
def test_untraceable_model_falls_back_with_one_logged_line(drift, reason, caplog):
    compiled, eager = (
        compute_means(ld.ExtendedKalmanFilter(ScalarModel(drift, True), backend=name)) for name in ("numba", "eager")
    )
    assert_allclose(compiled, eager, atol=1e-5)
    (message,) = get_warnings(caplog)
    assert reason in message


def test_model_that_draws_random_numbers_is_not_traced():
    assert ld.ConsistentFilter(ScalarModel(lambda m, x, u: x.cos(), True)).calls.recorded
    assert not ld.ConsistentFilter(ScalarModel(lambda m, x, u: x + torch.randn(1), True)).calls.recorded


class ChangingShapeModel(ScalarModel):
    def transition(self, x, u, dt):
        variance = self.noise * (1 + x * x) if (u > 0).any() else self.noise
        return ld.Gaussian(self.drift(self, x, u), variance=variance)


@pytest.mark.parametrize("model_class", [ScalarModel, ChangingShapeModel])
@pytest.mark.parametrize("drift", [lambda m, x, u: (0.9 * x.view(-1)).view(x.shape), scale_in_place])
def test_impure_model_may_use_views_in_place_operations_and_changing_shapes(drift, model_class):
    actual = compute_means(ld.ConsistentFilter(model_class(drift, False)))
    expected = compute_means(ld.ConsistentFilter(model_class(lambda m, x, u: 0.9 * x, False), backend="eager"))
    assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize(
    "change_model",
    [
        lambda model: model.gain.data.fill_(0.5),
        lambda model: model.noise.numpy().fill(1),
        lambda model: setattr(model, "gain", torch.nn.Parameter(torch.tensor(0.1))),
        lambda model: setattr(model, "process_variance", 2.0),
        lambda model: setattr(model, "dt", 0.3),
        lambda model: model.double(),
    ],
)
def test_reused_filter_follows_its_model(change_model, pure):
    model = ScalarModel(lambda m, x, u: m.gain * x, pure)
    filter = ld.ExtendedKalmanFilter(model)
    means_before = compute_means(filter)
    change_model(model)
    assert_array_equal(compute_means(filter), compute_means(ld.ExtendedKalmanFilter(model)))
    assert (compute_means(filter) != means_before).any()


def test_live_state_continues_with_changed_parameters():
    model = ScalarModel(lambda m, x, u: m.gain * x, True)
    filter = ld.ExtendedKalmanFilter(model)
    state = filter.start(create_generator())
    for _ in range(2):
        state, estimate = filter.step(state, [1.0], [0, 0])
    model.gain.data.fill_(0.25)
    assert filter.step(state, [1.0], [0, 0])[1].predicted == pytest.approx(0.25 * estimate.mean)

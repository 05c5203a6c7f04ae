"""The errors of a model on examples with known states, and least-squares fits of its linear parts."""

import numpy as np
import torch
from torch import Tensor

from latentdrift.data.scaling import Scaling, compute_scaling
from latentdrift.models.neural import NeuralModel
from latentdrift.ops.network import Network, wrap_columns
from latentdrift.ops.regression import fit_ridge_regression
from latentdrift.training.neural.examples import Examples


@torch.no_grad()
def fit_linear_part(
    network: Network, examples: Examples, targets: Tensor, point_scaling: Scaling, target_scaling: Scaling
) -> None:
    set_input_units(network, torch.cat([examples.states, examples.inputs], -1), point_scaling)
    network.set_units("output", *target_scaling)
    add_linear_fit(network, examples, (targets - network.output_mean) / network.output_scale)


def set_input_units(network: Network, points: Tensor, scaling: Scaling) -> None:
    """`scaling` is that of `points` [1, rows, I] before they are wrapped."""
    if network.periods:
        scaling = compute_scaling(wrap_columns(points[0], network.periods).numpy())
    network.set_units("input", *scaling)


@torch.no_grad()
def add_linear_fit(network: Network, examples: Examples, standardised_targets: Tensor) -> None:
    wrapped_points = wrap_columns(torch.cat([examples.states, examples.inputs], -1)[0], network.periods)
    points = ((wrapped_points - network.input_mean) / network.input_scale).numpy()
    regressors = np.column_stack([points, np.ones(len(points))])
    for index, target in enumerate(standardised_targets[0].numpy().T):
        is_observed = ~np.isnan(target)
        if is_observed.any():
            weights = torch.from_numpy(fit_ridge_regression(regressors[is_observed], target[is_observed]))
            network.matrix[index] += weights[:-1]
            network.bias[index] += weights[-1]


def compute_transition_errors(model: NeuralModel, examples: Examples) -> Tensor:
    """Return the errors in the next state, standardised by the drift's scale and the square root of the step size."""
    errors = examples.next_states - model.advance(examples.states, examples.inputs, examples.dt)
    return errors / (examples.dt.sqrt() * model.dt**0.5 * model.drift.output_scale)


def compute_output_errors(model: NeuralModel, examples: Examples) -> Tensor:
    return (examples.outputs - model.decode(examples.states, examples.inputs)) / model.decoder.output_scale


def _compute_masked_mean(values: Tensor, errors: Tensor) -> Tensor:
    """Return each channel's mean of `values`, over the rows at which `errors` is not NaN."""
    is_observed = ~errors.isnan()
    return (values * is_observed).sum((0, 1)) / is_observed.sum((0, 1)).clamp(min=1)


def estimate_variance(errors: Tensor, variance_factors: Tensor | float = 1.0) -> Tensor:
    return _compute_masked_mean(errors.nan_to_num(0).square() / variance_factors, errors) + 1e-9


def compute_gaussian_loss(errors: Tensor, variance_factors: Tensor | None = None) -> Tensor:
    """Return the mean negative log-likelihood of `errors` at the optimal variance, up to a constant."""
    if variance_factors is None:
        return 0.5 * estimate_variance(errors).log().mean()
    log_variance = estimate_variance(errors, variance_factors).log()
    return 0.5 * (log_variance + _compute_masked_mean(variance_factors.log(), errors)).mean()

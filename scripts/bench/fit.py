"""Time a fit of A, Q and R of a scalar linear model, in CPU seconds. Usage: fit.py [latentdrift | dynamax].

dynamax needs dm-tree, which has no build for Python 3.15, so run that part with an older interpreter.
"""

import sys
import time

import numpy as np
from scipy.signal import lfilter

ROW_COUNT = 500
MAX_EM_ITERATION_COUNT = 300


def simulate_observations():
    process_noise, sensor_noise = np.random.default_rng(0).normal(size=(2, ROW_COUNT))
    return (lfilter([1], [1, -0.9], process_noise) + sensor_noise)[:, None]


def time_latentdrift(y):
    import torch

    import latentdrift as ld

    torch.set_num_threads(1)
    start = ld.LinearModel(A=[[0.5]], C=[[1]], Q=[10], R=[0.1], x0_mean=[0], x0_cov=[1])
    for call in ("first", "second"):
        start_time = time.process_time()
        fit = ld.fit_parameters(start, ld.Series.from_arrays(y), ["A", "Q", "R"], torch.Generator())
        print(f"{call} call: {time.process_time() - start_time:.2f} s, log-likelihood {fit.log_likelihood:.2f}")


def time_dynamax(y):
    """Its EM also fits C and the prior. It runs until it is within 0.01 of its final log-likelihood."""
    import jax
    import jax.numpy as jnp
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    jax.config.update("jax_enable_x64", True)
    model, one = LinearGaussianSSM(1, 1, has_dynamics_bias=False, has_emissions_bias=False), jnp.ones((1, 1))
    parameters, properties = model.initialize(
        initial_mean=jnp.zeros(1),
        initial_covariance=one,
        dynamics_weights=0.5 * one,
        dynamics_covariance=10 * one,
        emission_weights=one,
        emission_covariance=0.1 * one,
    )
    iteration_count = MAX_EM_ITERATION_COUNT
    for call in ("first", "second"):
        start_time = time.process_time()
        _, history = model.fit_em(parameters, properties, jnp.asarray(y), num_iters=iteration_count, verbose=False)
        history = np.asarray(history)
        seconds = time.process_time() - start_time
        print(f"{call} call: {seconds:.2f} s for {iteration_count} iterations, log-likelihood {history[-1]:.2f}")
        iteration_count = int(np.argmax(history > history[-1] - 0.01)) + 1


if __name__ == "__main__":
    time_fit = time_dynamax if sys.argv[1:] == ["dynamax"] else time_latentdrift
    time_fit(simulate_observations())

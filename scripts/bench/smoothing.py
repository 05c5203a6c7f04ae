"""Particle smoothing beside `particles` and cuthbert, in CPU time.

All smoothers take Metropolis moves from the ancestor, and all but `consistent` run a bootstrap filter.
"""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import latentdrift as ld

RHO, ROW_COUNT, SEED_COUNT = 0.9, 500, 5
PARTICLE_COUNT = 1024


def create_model(size):
    """Each state is an autoregression with unit noise, and is observed with unit noise."""
    ones = np.ones(size)
    return ld.LinearModel(A=np.diag(RHO * ones), C=np.diag(ones), Q=ones, R=ones, x0_mean=0 * ones, x0_cov=ones)


def build_own_smoother(filter_class, series, particle_count):
    filter = filter_class(create_model(series.outputs.shape[1]).float(), particles=particle_count, gate=None)
    return lambda seed: ld.run_smoother(filter, series, torch.Generator().manual_seed(seed)).mean


def run_particles_smoother(model, particle_count):
    import particles

    algorithm = particles.SMC(fk=model, N=particle_count, store_history=True, collect="off")
    algorithm.run()
    return np.mean(algorithm.hist.backward_sampling_mcmc(particle_count), 1).reshape(model.T, -1)


def build_particles_smoother(series, particle_count):
    """With the library's own model classes, which draw from NumPy's global generator."""
    from particles import kalman, state_space_models

    identity = np.eye(series.outputs.shape[1])
    model = kalman.MVLinearGauss(F=RHO * identity, G=identity, covX=identity, covY=identity, cov0=identity)
    if len(identity) == 1:
        model = kalman.LinearGauss(rho=RHO, sigmaX=1.0, sigmaY=1.0, sigma0=1.0)

    def run_smoother(seed):
        np.random.seed(seed)
        return run_particles_smoother(state_space_models.Bootstrap(ssm=model, data=series.outputs), particle_count)

    return run_smoother


def build_handwritten_particles_smoother(series, particle_count):
    """With the densities written out in NumPy, which is faster."""
    import particles

    y = series.outputs

    class Bootstrap(particles.FeynmanKac):
        def M0(self, count):
            return self.rng.standard_normal((count, y.shape[1]))

        def M(self, t, previous):
            return RHO * previous + self.rng.standard_normal(previous.shape)

        def logG(self, t, previous, x):
            return -0.5 * ((y[t] - x) ** 2).sum(-1)

        def logpt(self, t, previous, x):
            return -0.5 * ((x - RHO * previous) ** 2).sum(-1)

    def run_smoother(seed):
        model = Bootstrap(len(y))
        model.rng = np.random.default_rng(seed)
        return run_particles_smoother(model, particle_count)

    return run_smoother


def build_cuthbert_smoother(series, particle_count):
    import cuthbert
    from cuthbert.smc.backward_sampler import build_smoother
    from cuthbert.smc.particle_filter import build_filter
    from cuthbertlib.resampling import ess_decorator, systematic
    from cuthbertlib.smc.smoothing import mcmc

    y, size = jnp.asarray(series.outputs, jnp.float32), series.outputs.shape[1]
    # Its initial state precedes the first row, so a state of 0 gives that row the model's prior.
    filter = build_filter(
        lambda key: jnp.zeros(size),
        lambda key, x, _: RHO * x + jax.random.normal(key, (size,)),
        lambda _, x, row: -0.5 * ((row - x) ** 2).sum(),
        particle_count,
        ess_decorator(systematic.resampling, 0.5),
    )
    smoother = build_smoother(
        lambda previous, x, _: -0.5 * ((x - RHO * previous) ** 2).sum(),
        partial(mcmc.simulate, n_steps=1),
        systematic.resampling,
        particle_count,
    )

    @jax.jit
    def compute_means(key):
        start_key, filter_key, smoother_key = jax.random.split(key, 3)
        states = cuthbert.filter(filter, y, filter.init_prepare(key=start_key), key=filter_key)
        return cuthbert.smoother(smoother, states, key=smoother_key).particles[1:].mean(1)

    return lambda seed: np.asarray(compute_means(jax.random.key(seed)))


def measure_cpu_time(function, *arguments):
    start_time = time.process_time()
    result = function(*arguments)
    return time.process_time() - start_time, result


def compare_smoothers():
    """The variance of the error falls as 1 / N, so time × squared error compares the times at equal accuracy."""
    builders = {
        "bootstrap": partial(build_own_smoother, ld.BootstrapFilter),
        "consistent": partial(build_own_smoother, ld.ConsistentFilter),
        "particles, hand-written": build_handwritten_particles_smoother,
        "particles": build_particles_smoother,
        "cuthbert": build_cuthbert_smoother,
    }
    for size in (1, 2):
        model, generator = create_model(size), torch.Generator().manual_seed(0)
        series = ld.simulate(model, 1, ROW_COUNT, generator)
        exact_mean = ld.run_smoother(ld.ExtendedKalmanFilter(model, gate=None), series, generator).mean
        costs = {}
        for name, build_smoother in builders.items():
            run_smoother = build_smoother(series, PARTICLE_COUNT)
            first_seconds, _ = measure_cpu_time(run_smoother, 0)
            seconds, means = zip(*(measure_cpu_time(run_smoother, seed) for seed in range(SEED_COUNT)), strict=True)
            error = np.sqrt(np.mean((np.array(means) - exact_mean) ** 2))
            costs[name] = np.median(seconds) * error**2
            print(
                f"D={size} {name}: {1000 * np.median(seconds):.1f} ms (first call {first_seconds:.2f} s), "
                f"RMSE {error:.4f}, {costs[name] / costs['bootstrap']:.2f}× the time of bootstrap at equal RMSE",
                flush=True,
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare_smoothers()

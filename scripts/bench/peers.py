"""The `consistent` filter in hand-written JAX, in cuthbert and in particles.

Each builder returns `run(initial_states[B, D], observations[B, T, M]) -> means[B, T, D]`. A model's
`transition(xp, x)` works with either array library.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

DT, Q, R, PRIOR_STD = 0.02, 0.02, 0.01, 0.3


class Problem(NamedTuple):
    transition: Callable
    H: np.ndarray
    has_nonlinear_sensor: bool  # the sensors read x[i] + 2 sin(x[i+1] / 2)
    particles: int


def build_lorenz96_transition(forcing: float) -> Callable:
    def transition(xp, x):
        def drift(x):
            return (xp.roll(x, -1, -1) - xp.roll(x, 2, -1)) * xp.roll(x, 1, -1) - x + forcing

        k1 = drift(x)
        k2 = drift(x + DT / 2 * k1)
        k3 = drift(x + DT / 2 * k2)
        return x + DT / 6 * (k1 + 2 * (k2 + k3) + drift(x + DT * k3))

    return transition


def apply_silu(xp, x):
    return jax.nn.silu(x) if xp is jnp else x / (1 + np.exp(-x))


def build_perceptron_transition(layers: list[tuple[np.ndarray, np.ndarray]], skip: np.ndarray) -> Callable:
    def transition(xp, x):
        hidden = x = x.astype(np.float32)
        for weight, bias in layers[:-1]:
            hidden = apply_silu(xp, hidden @ weight.T + bias)
        return x + DT * (hidden @ layers[-1][0].T + layers[-1][1] + x @ skip.T)

    return transition


def build_linear_proposal(H: np.ndarray) -> Callable:
    """The locally optimal proposal, with its matrices worked out before the run."""
    S = Q * H @ H.T + R * np.eye(len(H))
    gain = Q * H.T @ np.linalg.inv(S)
    matrices = H, gain, np.linalg.cholesky(Q * (np.eye(H.shape[1]) - gain @ H)), np.linalg.inv(np.linalg.cholesky(S))
    H, gain, cholesky_factor, whitening = (matrix.astype(np.float32) for matrix in matrices)

    def propose(mean, y, noise):
        innovation = y - mean @ H.T
        return mean + innovation @ gain.T + noise @ cholesky_factor.T, -0.5 * ((innovation @ whitening.T) ** 2).sum(-1)

    return propose


def build_nonlinear_proposal(H: np.ndarray) -> Callable:
    """A Jacobian for each particle. The 2×2 Cholesky factor is written out, which is far faster than LAPACK's."""
    first, second = H.argmax(1), (H.argmax(1) + 1) % H.shape[1]

    def decode(x):
        return x[first] + 2 * jnp.sin(x[second] / 2)

    def propose(mean, y, noise):
        G = jax.jacfwd(decode)(mean) * (Q / R) ** 0.5
        a = jnp.sqrt(1 + (G[0] ** 2).sum())
        b = (G[0] * G[1]).sum() / a
        c = jnp.sqrt(1 + (G[1] ** 2).sum() - b**2)

        def apply_gain(v, shift):
            p = v[0] / (a + shift)
            q = (v[1] - b * p) / (c + shift) / c
            return G[0] * (p - b * q) / a + G[1] * q

        z = apply_gain((y - decode(mean)) / R**0.5, 0) + noise - apply_gain((G * noise).sum(1), 1)
        x = mean + Q**0.5 * z
        return x, 0.5 * ((noise**2).sum() - (z**2).sum() - ((y - decode(x)) ** 2).sum() / R) - jnp.log(a * c)

    return jax.vmap(propose, (0, None, 0))


def vectorise_filter(filter_trajectory: Callable) -> Callable:
    @jax.jit
    def run(initial_state, observations):
        keys = jax.random.split(jax.random.key(0), len(initial_state))
        # Unbatched, `cond` really skips the resampling; under vmap it becomes a select.
        return (
            filter_trajectory(keys[0], initial_state[0], observations[0])[None]
            if len(initial_state) == 1
            else jax.vmap(filter_trajectory)(keys, initial_state, observations)
        )

    return lambda initial_state, observations: np.asarray(run(initial_state, observations))


def build_jax_filter(problem: Problem) -> Callable:
    """jit, scan, vmap and O(N) systematic resampling."""
    particle_count, propose = (
        problem.particles,
        (build_nonlinear_proposal if problem.has_nonlinear_sensor else build_linear_proposal)(problem.H),
    )

    def resample(weights, key):
        ends = jnp.floor(jnp.cumsum(weights) * particle_count + jax.random.uniform(key)).astype(jnp.int32)
        return jnp.minimum(
            jnp.cumsum(jnp.zeros(particle_count, jnp.int32).at[ends].add(1, mode="drop")), particle_count - 1
        )

    def step(carry, row):
        (x, log_weights), (key, y) = carry, row
        noise_key, offset_key = jax.random.split(key)
        x, increment = propose(problem.transition(jnp, x), y, jax.random.normal(noise_key, x.shape))
        log_weights = log_weights + increment - logsumexp(log_weights + increment)
        weights = jnp.exp(log_weights)
        carry = jax.lax.cond(
            1 / jnp.sum(weights**2) < particle_count / 2,
            lambda: (x[resample(weights, offset_key)], jnp.zeros(particle_count)),
            lambda: (x, log_weights),
        )
        return carry, weights @ x

    def filter_trajectory(key, initial_state, observations):
        keys = jax.random.split(key, len(observations) + 1)
        x = initial_state + PRIOR_STD * jax.random.normal(keys[0], (particle_count, len(initial_state)))
        return jax.lax.scan(step, (x, jnp.zeros(particle_count)), (keys[1:], observations))[1]

    return vectorise_filter(filter_trajectory)


def build_cuthbert_filter(problem: Problem) -> Callable:
    import cuthbert
    from cuthbert.smc.particle_filter import build_filter
    from cuthbertlib.resampling import ess_decorator, systematic

    propose, size = build_linear_proposal(problem.H), problem.H.shape[1]

    def filter_trajectory(key, initial_state, observations):
        filter = build_filter(
            lambda key: initial_state + PRIOR_STD * jax.random.normal(key, (size,)),
            lambda key, x, y: propose(problem.transition(jnp, x), y, jax.random.normal(key, (size,)))[0],
            lambda x, _, y: propose(problem.transition(jnp, x), y, jnp.zeros(size))[1],
            problem.particles,
            ess_decorator(systematic.resampling, 0.5),
        )
        start, rest = jax.random.split(key)
        states = cuthbert.filter(filter, observations, filter.init_prepare(key=start), key=rest)
        return jnp.einsum("tn,tnd->td", jax.nn.softmax(states.log_weights), states.particles)[1:]

    return vectorise_filter(filter_trajectory)


def build_particles_filter(problem: Problem) -> Callable:
    import particles
    from particles.collectors import Moments

    propose, random = build_linear_proposal(problem.H), np.random.default_rng(0)

    class Guided(particles.FeynmanKac):
        def __init__(self, initial_state, observations):
            super().__init__(len(observations))
            self.initial_state, self.observations = initial_state, observations

        def M0(self, particle_count):
            return self.M(
                0,
                self.initial_state
                + PRIOR_STD * random.standard_normal((particle_count, len(self.initial_state)), np.float32),
            )

        def M(self, t, x):
            noise = random.standard_normal(x.shape, np.float32)
            next_x, self.increment = propose(problem.transition(np, x), self.observations[t], noise)
            return next_x

        def logG(self, t, previous, x):
            return self.increment.astype(float)

    def filter_trajectory(initial_state, observations):
        smc = particles.SMC(
            Guided(initial_state, observations), N=problem.particles, collect=[Moments(mom_func=np.dot)]
        )
        smc.run()
        return smc.summaries.moments

    return lambda initial_state, observations: np.array(
        [filter_trajectory(*pair) for pair in zip(initial_state, observations, strict=True)]
    )

"""Plants whose sensors degrade at row T and whose transition changes at row 2T."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from latentdrift.backend import Backend, Carry, Schedule, convert_to_numpy
from latentdrift.filters.kalman import SquareRootGaussian, propagate_covariance, update_gaussian
from latentdrift.models.rollout import simulate_states
from latentdrift.ops.linalg import compute_cholesky, create_identity, matvec
from latentdrift.series import Series, concatenate
from latentdrift.settings.systems import SwitchedLinearSettings, SwitchedLorenzSettings, SwitchedSettings
from latentdrift.systems.lorenz import Lorenz63
from latentdrift.systems.simulate import add_time_labels, require_simulation_size

_MIN_TRANSITION_CHANGE = 0.2  # between the two transitions, in the spectral norm


@dataclass
class GroundTruth:
    """A simulated series, with the quantities that a tracker estimates."""

    system: SwitchedSystem
    series: Series
    noise_free_outputs: np.ndarray  # [rows, M], the outputs without sensor noise
    noise_std: np.ndarray  # [rows, M]
    is_switched: np.ndarray  # [rows]

    @cached_property
    def kalman_predictions(self) -> np.ndarray | None:
        """[rows, M], the predictions of a Kalman filter that knows the system."""
        return self.system.compute_kalman_predictions(self.series, self.noise_std, self.is_switched)


class SwitchedSystem(ABC):
    """`data.plant_seed` draws the plant, so that training and tracking with different seeds use the same plant."""

    Settings: ClassVar[type[SwitchedSettings]]
    size: int

    def __init__(self, **settings: Any) -> None:
        self.settings = self.Settings(**settings)
        self.plant_rng = np.random.default_rng(self.settings.plant_seed)

    @abstractmethod
    def simulate_plant(self, switched: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """States of about unit variance, and inputs. `switched` marks the rows reached by the second transition."""

    def compute_kalman_predictions(
        self, series: Series, noise_std: np.ndarray, switched: np.ndarray
    ) -> np.ndarray | None:
        return None

    def draw_sensors(self) -> None:
        self.C = self.plant_rng.normal(size=(self.settings.sensors, self.size)) / self.size**0.5

    def simulate_with_truth(self, steps: int, generator: torch.Generator, *, changes: bool = True) -> GroundTruth:
        settings, rng = self.settings, np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        row = np.arange(steps) * changes
        switched = row >= 2 * settings.change_at
        states, inputs = self.simulate_plant(switched, rng)
        noise_std = np.full((steps, settings.sensors), settings.noise_std)
        noise_std[row >= settings.change_at, : settings.degraded] = settings.degraded_std
        outputs = states @ self.C.T
        series = add_time_labels(
            Series.from_arrays(outputs + noise_std * rng.normal(size=outputs.shape), inputs, states, dt=1.0)
        )
        return GroundTruth(self, series, outputs, noise_std, switched)

    def simulate(self, trajectories: int, steps: int, generator: torch.Generator, *, changes: bool = True) -> Series:
        """Without `changes`, only as many rows as come before the first one."""
        require_simulation_size(trajectories, steps, self.settings.sensors + self.size)
        steps = steps if changes else min(steps, self.settings.change_at)
        runs = [self.simulate_with_truth(steps, generator, changes=changes).series for _ in range(trajectories)]
        joined = concatenate(runs)
        return add_time_labels(replace(joined, row_numbers=np.arange(len(joined))))


class SwitchedLinear(SwitchedSystem):
    """Damped rotations in a random basis, driven by noise and by inputs that step at random times."""

    Settings = SwitchedLinearSettings
    settings: SwitchedLinearSettings

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.size = self.settings.size
        self.transitions = [self._draw_transition() for _ in range(2)]
        while np.linalg.norm(self.transitions[1] - self.transitions[0], 2) < _MIN_TRANSITION_CHANGE:
            self.transitions[1] = self._draw_transition()
        self.B = 0.05 * self.plant_rng.normal(size=(self.size, self.settings.controls))
        self.draw_sensors()

    def _draw_transition(self) -> np.ndarray:
        moduli, angles = self.plant_rng.uniform(0.85, 0.97, self.size), self.plant_rng.uniform(0.1, 1.0, self.size)
        blocks = [
            m * np.array([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]])
            for m, a in zip(moduli[: self.size // 2], angles, strict=False)
        ]
        basis = np.linalg.qr(self.plant_rng.normal(size=(self.size, self.size)))[0]
        return basis @ block_diag(*blocks, *moduli[len(moduli) - self.size % 2 :]) @ basis.T

    def _compute_process_noise(self, A: np.ndarray) -> np.ndarray:
        """Gives each state a variance of `state_std²`, before the inputs add theirs."""
        return self.settings.state_std**2 * (np.eye(self.size) - A @ A.T)

    def simulate_plant(self, switched: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        steps, controls = len(switched), self.settings.controls
        inputs = np.take_along_axis(
            rng.normal(size=(steps + 1, controls)), np.cumsum(rng.random((steps, controls)) < 0.1, 0), 0
        )
        cholesky_factors = [np.linalg.cholesky(self._compute_process_noise(A)) for A in self.transitions]
        states = rng.normal(size=(steps, self.size))
        states[0] *= self.settings.state_std
        for row, mode in enumerate(switched[1:].astype(int), 1):
            states[row] = (
                self.transitions[mode] @ states[row - 1]
                + self.B @ inputs[row - 1]
                + cholesky_factors[mode] @ states[row]
            )
        return states, inputs

    def compute_kalman_predictions(self, series: Series, noise_std: np.ndarray, switched: np.ndarray) -> np.ndarray:
        C, B = torch.from_numpy(self.C), torch.from_numpy(self.B)
        transitions = [
            torch.from_numpy(np.stack([A, self._compute_process_noise(A)]))[:, None, None] for A in self.transitions
        ]

        def run_kalman_step(_: Any, prior: SquareRootGaussian, row: Any, __: Any) -> tuple[SquareRootGaussian, Tensor]:
            observations, inputs, noise_variance, is_switched = row
            predicted = prior.mean @ C.T
            posterior, _ = update_gaussian(
                prior, observations - predicted, C[None, None], noise_variance, noise_variance > 0
            )
            A, Q = (
                torch.where(is_switched[..., None], after, before) for before, after in zip(*transitions, strict=True)
            )
            factor = compute_cholesky(propagate_covariance(posterior.cholesky_factor, A, Q))
            return SquareRootGaussian(matvec(A, posterior.mean) + inputs @ B.T, factor), predicted

        prior = SquareRootGaussian(
            C.new_zeros(1, 1, self.size), self.settings.state_std * create_identity(self.size, C)
        )
        columns = series.outputs, series.inputs, noise_std**2, np.append(switched[1:], True)[:, None]
        schedule = Schedule(np.zeros(1, np.uint64), np.zeros((len(series), 1), np.int64), np.array([len(series)]))
        with torch.no_grad():
            scan = Backend("auto", C).create_scan(run_kalman_step, 1)
            _, predicted = scan.run_steps(
                {}, Carry(prior), tuple(values[:, None, None] for values in columns), schedule
            )
        return convert_to_numpy(predicted)[:, 0, 0]


class SwitchedLorenz63(SwitchedSystem):
    """Lorenz-63 seen through random linear sensors. Its parameters change at the switch."""

    Settings = SwitchedLorenzSettings
    settings: SwitchedLorenzSettings
    size = 3

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        shared_settings = {"dt": self.settings.dt, "process_noise": self.settings.process_noise}
        self.systems = [
            Lorenz63(**shared_settings),
            Lorenz63(**shared_settings, sigma=self.settings.sigma_after, rho=self.settings.rho_after),
        ]
        self.draw_sensors()

    @torch.no_grad()
    def simulate_plant(self, switched: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        points = self.systems[0].attractor
        states = points[rng.integers(len(points))][None, None]
        for mode, run in groupby(switched[1:]):
            inputs, key = np.empty((1, len(list(run)), 0)), rng.integers(2**63, size=1, dtype=np.uint64)
            states = torch.cat([states, simulate_states(self.systems[int(mode)], states[:, -1:], inputs, key)], 1)
        standardised = (states[0] - points.mean(0)) / points.std(0)
        return standardised.numpy() * self.settings.state_std, np.empty((len(switched), 0))

"""Random plants and faults, on which the monitors' constants are chosen and their rates are measured.

`simulate_log(row_count, fault)` gives a training log on its first call, and a test log on each later one.
"""

from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter


class Log(NamedTuple):
    outputs: np.ndarray
    inputs: np.ndarray
    is_faulty: np.ndarray


def draw_log_uniform(rng: np.random.Generator, low: float, high: float, size: int | None = None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def filter_low_pass(values: np.ndarray, time_constant: float) -> np.ndarray:
    pole = np.exp(-1 / time_constant)
    return lfilter([1 - pole], [1, -pole], values)


def draw_coloured_noise(rng: np.random.Generator, row_count: int, time_constant: float) -> np.ndarray:
    """Return a stationary first-order autoregression with unit variance."""
    pole = np.exp(-1 / time_constant)
    return lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.normal(size=row_count), zi=[pole * rng.normal()])[0]


class LinearPlant:
    """A stationary linear plant with one input, seen through random sensors. A sensor's fault is in sensor 0."""

    SENSOR_FAULTS = ("noise", "offset", "gain", "stuck", "blank")
    PROCESS_FAULTS = ("transition", "slower transition", "input gain", "disturbance", "process noise")
    FAULT_ROW = 500

    def __init__(self, state_count: int, sensor_count: int, seed: int) -> None:
        self.rng = rng = np.random.default_rng([state_count, sensor_count, seed])
        basis, poles = np.linalg.qr(rng.normal(size=(state_count, state_count))).Q, rng.uniform(0.6, 0.95, state_count)
        self.A = basis * poles @ basis.T
        self.B = 0.3 * rng.normal(size=state_count)
        self.C = rng.normal(size=(sensor_count, state_count))

    def simulate_log(self, row_count: int, fault: str | None = None) -> Log:
        rng, state_count = self.rng, len(self.A)
        inputs = rng.uniform(-1, 1, row_count // 12 + 1).repeat(12)[:row_count, None]
        states, disturbance = rng.normal(size=(row_count, state_count)), 0.3 * rng.choice([-1, 1], state_count)
        is_faulty = (np.arange(row_count) >= self.FAULT_ROW) & (fault is not None)
        for row in range(1, row_count):
            active_fault = fault if is_faulty[row] else None
            change = (
                (0.6 if active_fault == "transition" else 1) * self.A @ states[row - 1]
                + (2 if active_fault == "input gain" else 1) * self.B * inputs[row - 1]
                + (active_fault == "disturbance") * disturbance
                - states[row - 1]
            )
            noise = (0.2 if active_fault == "process noise" else 0.05) * states[row]
            states[row] = states[row - 1] + (0.5 if active_fault == "slower transition" else 1) * change + noise
        outputs = states @ self.C.T + 0.05 * rng.normal(size=(row_count, len(self.C)))
        values = outputs[self.FAULT_ROW :, 0]
        if fault in self.SENSOR_FAULTS:
            values[:] = {
                "noise": values + 0.4 * rng.normal(size=len(values)),
                "offset": values + 2 * values.std(),
                "gain": 2 * values,
                "stuck": values[0],
                "blank": np.nan,
            }[fault]
        return Log(outputs, inputs, is_faulty)


class DriftingMachine:
    """Weakly coupled sensors that wander, warm up, oscillate and are quantised. Its faults end.

    A test log continues the training log. The unit of each sensor is its short-term standard deviation.
    """

    FAULTS = ("small shift", "shift", "large shift", "variance", "ramp")
    _KINDS = ("flow", "vibration", "vibration", "load", "white", "quantised", "thermal", "thermal")
    _LENGTH = 10_000

    def __init__(self, seed: int) -> None:
        self.rng = rng = np.random.default_rng([1, seed])
        kinds = [*self._KINDS, *rng.choice(self._KINDS, rng.integers(3))]
        self.shared_noise = draw_coloured_noise(rng, self._LENGTH, rng.uniform(0.3, 3))
        self.signals = np.column_stack([self._simulate_sensor(kind) for kind in kinds])
        self.resolutions = np.array(
            [rng.uniform(0.5, 2.5) if kind in ("flow", "quantised") else 1e-3 for kind in kinds]
        )
        self.training_row_count = 0

    def _simulate_sensor(self, kind: str) -> np.ndarray:
        rng, rows = self.rng, np.arange(self._LENGTH)
        noise = draw_coloured_noise(rng, len(rows), draw_log_uniform(rng, 0.2, 1.5))
        noise *= np.exp(rng.uniform(0, 0.25) * draw_coloured_noise(rng, len(rows), 1_000))
        warm_up = rng.normal() * np.exp(-rows / draw_log_uniform(rng, 1_000, 5_000))
        wander = draw_coloured_noise(rng, len(rows), draw_log_uniform(rng, 200, 2_000))
        steps = rng.normal(size=len(rows)) * (rng.random(len(rows)) < draw_log_uniform(rng, 3e-4, 4e-3))
        phase = 2 * np.pi * np.cumsum(1 + 0.3 * draw_coloured_noise(rng, len(rows), 50))
        match kind:
            case "flow":
                adjustment = rng.choice([0, 0, 1]) * rng.uniform(1, 4) * (rows < rng.integers(20, 380))
                return noise + adjustment + draw_log_uniform(rng, 0.1, 1) * (wander + 5 * warm_up) + rng.uniform(0, 3)
            case "vibration":
                noise = 0.8 * noise + 0.5 * self.shared_noise + rng.uniform() * np.sin(phase / rng.uniform(3, 40))
                plateaus = lfilter([1], [1, -0.999], steps) + 2 * np.convolve(
                    rng.permutation(steps), np.ones(15), "same"
                )
                return noise + draw_log_uniform(rng, 0.2, 1.5) * (wander + 5 * warm_up + 2 * plateaus)
            case "load":
                return 1 - rng.gamma(2, 0.6, len(rows)) + rng.uniform(0, 1.5) * np.sin(phase / rng.uniform(30, 120))
            case "thermal":
                thermostat = rng.choice([0, 4]) * filter_low_pass(np.sign(np.sin(phase / rng.uniform(60, 150))), 8)
                draughts = filter_low_pass(lfilter([1], [1, -0.995], steps), 30)
                amplitude = draw_log_uniform(rng, 0.1, 1) * np.exp(0.7 * draw_coloured_noise(rng, len(rows), 500))
                drift = filter_low_pass(amplitude * (wander - wander[0]), 15) + 4 * warm_up + 3 * draughts
                return noise + thermostat + draw_log_uniform(rng, 2, 20) * drift
        return noise + rng.uniform(0, 3)

    def simulate_log(self, row_count: int, fault: str | None = None) -> Log:
        rng, rows = self.rng, np.arange(row_count)
        outputs = self.signals[self.training_row_count + rows]
        self.training_row_count = self.training_row_count or row_count
        start, duration = rng.integers(100, 250), rng.integers(200, 450)
        is_faulty = (rows >= start) & (rows < start + duration) & (fault is not None)
        profile = filter_low_pass(is_faulty.astype(float), draw_log_uniform(rng, 1, 25))
        profile += rng.uniform(-0.05, 0.05) * (rows >= start + duration)  # the plant does not return exactly
        sign, sensor = rng.choice([-1, 1]), rng.choice([0, 0, 0, 1])
        match fault:
            case "small shift":
                outputs[:, sensor] += sign * rng.uniform(1.5, 3) * profile
            case "shift":
                outputs[:, sensor] += sign * draw_log_uniform(rng, 3, 12) * profile
            case "large shift":
                outputs[:, :3] += np.outer(profile, rng.normal(size=3) * draw_log_uniform(rng, 5, 200))
            case "variance":
                outputs[:, sensor] += rng.uniform(1.5, 5) * profile * draw_coloured_noise(rng, row_count, 2)
            case "ramp":
                outputs[:, sensor] += sign * draw_log_uniform(rng, 5, 30) * profile * (rows - start) / duration
        return Log(np.round(outputs / self.resolutions) * self.resolutions, np.empty((row_count, 0)), is_faulty)


class ControlledProcess:
    """A stationary process under PI control. The log has its sensors, its valves, and analysers that hold a sample."""

    FAULTS = ("step", "random variation", "slow drift", "sticking valve", "stuck valve", "changed dynamics")
    FAULT_ROW = 160
    _SETTLING_ROWS = 400

    def __init__(self, seed: int) -> None:
        self.rng = rng = np.random.default_rng([2, seed])
        state_count, self.loop_count = rng.integers(10, 22), rng.integers(4, 10)
        self.rates = 1 - np.exp(-1 / draw_log_uniform(rng, 0.7, 40, state_count))
        coupling = rng.normal(size=(state_count, state_count)) * (rng.random((state_count, state_count)) < 0.2)
        self.coupling = 0.4 * np.tril(coupling, -1)
        self.noise_std = np.sqrt(2 * self.rates) * draw_log_uniform(rng, 0.2, 1, state_count)
        is_smooth = (np.arange(state_count) >= self.loop_count) & (rng.random(state_count) < 0.3)  # as a large tank
        self.rates[is_smooth] = draw_log_uniform(rng, 0.01, 0.05, is_smooth.sum())
        self.noise_std[is_smooth] = 0
        self.coupling[is_smooth] *= 10
        self.coupling[:, is_smooth] *= 0.3
        mixing = rng.normal(size=(state_count, state_count)) * (rng.random((state_count, state_count)) < 0.15)
        self.C = np.vstack([np.eye(state_count), mixing])
        self.sensor_std = draw_log_uniform(rng, 0.05, 1.5, len(self.C))
        self.sensor_std[:state_count][is_smooth] = 0.03
        self.hold_rows = np.where(np.arange(len(self.C)) < 1.3 * state_count, 1, rng.choice([2, 2, 5], len(self.C)))
        loop_rates = self.rates[: self.loop_count]
        self.proportional_gains = rng.uniform(0.05, 0.4, self.loop_count) / loop_rates
        self.integral_gains = self.proportional_gains * loop_rates * rng.uniform(0.02, 0.5, self.loop_count)

    def simulate_log(self, row_count: int, fault: str | None = None) -> Log:
        rng, loops, rows = self.rng, slice(self.loop_count), np.arange(-self._SETTLING_ROWS, row_count)
        is_faulty = (rows >= self.FAULT_ROW) & (fault is not None)
        size, loop = draw_log_uniform(rng, 1, 8), rng.integers(self.loop_count)
        target = loop if "valve" in (fault or "") else rng.integers(len(self.rates))
        disturbance = (
            is_faulty
            * size
            * {
                "step": 1,
                "random variation": draw_coloured_noise(rng, len(rows), draw_log_uniform(rng, 1, 30)),
                "slow drift": 2 * (rows - self.FAULT_ROW) / (row_count - self.FAULT_ROW),
                "stuck valve": 0.5 * (rows - self.FAULT_ROW) / (row_count - self.FAULT_ROW),
            }.get(fault, 0)
        )
        process_noise = self.noise_std * rng.normal(size=(len(rows), len(self.rates)))
        sensors = self.sensor_std * rng.normal(size=(len(rows), len(self.C)))
        commands, state = np.zeros((len(rows), self.loop_count)), np.zeros(len(self.rates))
        integral, valves = np.zeros(self.loop_count), np.zeros(self.loop_count)
        dead_band = np.inf if fault == "stuck valve" else size * self.proportional_gains[loop]
        for row in range(len(rows)):
            sensors[row] += self.C @ state
            integral -= self.integral_gains * sensors[row, loops]
            commands[row] = integral - self.proportional_gains * sensors[row, loops]
            is_stuck = is_faulty[row] and "valve" in fault and abs(commands[row, loop] - valves[loop]) < dead_band
            valves = np.where(is_stuck & (np.arange(self.loop_count) == loop), valves, commands[row])
            drive = self.coupling @ state - state
            drive[loops] += valves
            drive[target] += disturbance[row]
            if is_faulty[row] and fault == "changed dynamics":
                drive[target] /= 1 + size
            state = state + self.rates * drive + process_noise[row]
        sample_rows = np.arange(len(rows))[:, None] // self.hold_rows * self.hold_rows
        outputs = np.hstack([np.take_along_axis(sensors, sample_rows, 0), commands]).round(3)
        return Log(outputs[rows >= 0], np.empty((row_count, 0)), is_faulty[rows >= 0])

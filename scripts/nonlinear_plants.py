"""The stable nonlinear plants of check_plants.py. The unit of time is one row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

WARMUP = 50
_SUBSTEP_COUNT = 4
_SETTLING_ROW_COUNT = 300  # simulated before each record
_TEST_ROW_COUNT, _HOLD_ROW_COUNT = 600, 400
_TEST_SEEDS = range(100, 104)
_DISTURBANCE_TIME_CONSTANT = 20


class Record(NamedTuple):
    """Arrays [trajectories, rows, channels]."""

    inputs: np.ndarray
    outputs: np.ndarray
    true_outputs: np.ndarray  # without sensor noise


class Controller(NamedTuple):
    """A PI controller of the first output."""

    proportional_gain: float
    integral_gain: float
    setpoint_range: tuple[float, float]


@dataclass(frozen=True)
class Plant:
    compute_rates: Callable[..., list[float]]  # of the states, then the inputs
    compute_outputs: Callable[..., list[float]]  # of the states
    initial_state: tuple[float, ...]
    input_range: tuple[float, float]
    row_count: int
    hold_row_count: int  # the mean time between changes of an input or a set point
    noise_std: float
    disturbance_std: float = 0.0  # of an unmeasured, autocorrelated addition to the inputs in training
    input_count: int = 1
    has_smooth_inputs: bool = False
    sensor_limit: float = np.inf
    controller: Controller | None = None

    def simulate_training_log(self, seed: int) -> Record:
        random = np.random.default_rng(seed)
        commands = self._sample_commands(self.row_count, random)
        return self._simulate_record([commands], random, self.controller, self.disturbance_std)

    def simulate_test_records(self, log: Record) -> dict[str, Record]:
        """Return open-loop records: new inputs inside the range of `log`, then inputs held at and beyond its edges."""
        low, high, random = log.inputs.min((0, 1)), log.inputs.max((0, 1)), np.random.default_rng(_TEST_SEEDS.stop)
        inputs = [self._sample_commands(_TEST_ROW_COUNT, np.random.default_rng(seed)) for seed in _TEST_SEEDS]
        if self.controller:
            inputs = self._simulate_record(inputs, random, self.controller).inputs
            inputs = np.pad(inputs, ((0, 0), (_SETTLING_ROW_COUNT, 0), (0, 0)), "edge")
        records = {"inside": self._simulate_record(np.clip(inputs, low, high), random)}
        for name, margin in (("edge", 0.0), ("beyond", 0.2 * (high - low))):
            row_counts = _SETTLING_ROW_COUNT + WARMUP, _HOLD_ROW_COUNT
            steps = [np.repeat([log.inputs.mean((0, 1)), end], row_counts, 0) for end in (low - margin, high + margin)]
            records[name] = self._simulate_record(steps, random)
        return records

    def _sample_commands(self, row_count: int, random: np.random.Generator) -> np.ndarray:
        """Return the inputs or, under a controller, its set points."""
        shape = _SETTLING_ROW_COUNT + row_count, self.input_count
        levels = random.uniform(*(self.controller.setpoint_range if self.controller else self.input_range), shape)
        durations = (self.hold_row_count * random.uniform(0.3, 1.7, shape[0])).astype(int)
        commands = levels.repeat(durations, 0)[: shape[0]]
        return gaussian_filter1d(commands, self.hold_row_count / 2, 0) if self.has_smooth_inputs else commands

    def _simulate_record(
        self, commands, random: np.random.Generator, controller: Controller | None = None, disturbance_std: float = 0.0
    ) -> Record:
        trajectories = [list(self._generate_rows(values, random, controller, disturbance_std)) for values in commands]
        fields = zip(*(zip(*rows[_SETTLING_ROW_COUNT:], strict=True) for rows in trajectories), strict=True)
        return Record(*map(np.array, fields))

    def _generate_rows(
        self, commands: np.ndarray, random: np.random.Generator, controller: Controller | None, disturbance_std: float
    ):
        state, integral, disturbance = np.array(self.initial_state, float), np.mean(self.input_range), 0.0
        decay = np.exp(-1 / _DISTURBANCE_TIME_CONSTANT)
        for command in commands:
            true_outputs = np.array(self.compute_outputs(*state))
            outputs = np.minimum(true_outputs + random.normal(0, self.noise_std, len(true_outputs)), self.sensor_limit)
            inputs = command
            if controller:
                error = command - outputs[0]
                integral = np.clip(integral + controller.integral_gain * error, *self.input_range)
                inputs = np.clip(integral + controller.proportional_gain * error, *self.input_range)
            yield inputs, outputs, np.minimum(true_outputs, self.sensor_limit)
            disturbance = decay * disturbance + random.normal(0, disturbance_std * (1 - decay**2) ** 0.5, len(inputs))
            for _ in range(_SUBSTEP_COUNT):
                state = state + np.array(self.compute_rates(*state, *(inputs + disturbance))) / _SUBSTEP_COUNT


def compute_outflow(level: float) -> float:
    return max(level, 0) ** 0.5


def compute_tank_rates(upper: float, lower: float, pump: float) -> list[float]:
    flow = 0.2 * compute_outflow(upper)
    return [0.15 * max(pump, 0) - flow, flow - 0.2 * compute_outflow(lower)]


def compute_overflowing_tank_rates(upper: float, lower: float, pump: float) -> list[float]:
    upper_rate, lower_rate = compute_tank_rates(upper, lower, pump)
    upper_overflow, lower_overflow = 2 * max(upper - 9, 0), 2 * max(lower - 10, 0)
    return [upper_rate - upper_overflow, lower_rate + 0.7 * upper_overflow - lower_overflow]


def compute_lagged_tank_rates(flow: float, upper: float, lower: float, pump: float) -> list[float]:
    return [(pump - flow) / 5, *compute_tank_rates(upper, lower, flow)]


def compute_mixer_rates(concentration: float, sensor: float, flow: float) -> list[float]:
    return [0.1 * (flow * (1 - concentration) - 0.5 * concentration), (concentration - sensor) / 4]


def compute_reactor_rates(conversion: float, temperature: float, coolant: float) -> list[float]:
    reaction = 0.1 * (1 - conversion) * np.exp(temperature / (1 + temperature / 20))
    return [0.1 * (reaction - conversion), 0.1 * (6 * reaction - temperature + 1.5 * (coolant - temperature))]


def compute_valve_rates(flow: float, level: float, command: float) -> list[float]:
    return [(np.clip(command, -0.6, 0.5) - flow) / 4, (flow - level) / 12]


def compute_pendulum_rates(angle: float, velocity: float, torque: float) -> list[float]:
    return [0.25 * velocity, 0.25 * (torque - np.sin(angle) - 0.6 * velocity)]


def compute_heater_rates(element: float, sensor: float, power: float) -> list[float]:
    """Temperatures are multiples of the ambient one."""
    return [0.05 * max(power, 0) - 0.01 * (element - 1) - 0.003 * (element**4 - 1), (element - sensor) / 6]


def compute_equal_percentage_rates(flow: float, temperature: float, opening: float) -> list[float]:
    return [(10 ** (opening - 1) - flow) / 3, (flow - temperature) / 15]


def compute_dead_zone_rates(speed: float, command: float) -> list[float]:
    return [(command - np.clip(command, -0.3, 0.3) - speed) / 10]


def compute_van_de_vusse_rates(reactant: float, product: float, dilution: float) -> list[float]:
    reactant_rate = dilution * (10 - reactant) - 5 / 6 * reactant - reactant**2 / 6
    return [0.06 * reactant_rate, 0.06 * (5 / 6 * reactant - (5 / 3 + dilution) * product)]


def compute_coupled_tank_rates(left: float, right: float, left_pump: float, right_pump: float) -> list[float]:
    flow = 0.1 * np.sign(left - right) * compute_outflow(abs(left - right))
    left_rate = 0.1 * max(left_pump, 0) - 0.15 * compute_outflow(left) - flow
    return [left_rate, 0.1 * max(right_pump, 0) - 0.1 * compute_outflow(right) + flow]


def compute_vehicle_rates(speed: float, thrust: float, throttle: float) -> list[float]:
    return [0.05 * (thrust - speed * abs(speed) - 0.1 * speed), (throttle - thrust) / 4]


def compute_exchanger_rates(wall: float, outlet: float, flow: float) -> list[float]:
    return [0.1 * (max(flow, 0) * (1 - wall) - 0.5 * (wall - outlet)), 0.1 * (wall - 2 * outlet)]


def read_first_state(*state: float) -> list[float]:
    return [state[0]]


def read_last_state(*state: float) -> list[float]:
    return [state[-1]]


DEVELOPMENT_PLANTS = {
    "two tanks": Plant(compute_tank_rates, read_last_state, (4, 4), (1, 4), 1500, 25, 0.05),
    "overflowing tanks": Plant(
        compute_overflowing_tank_rates,
        read_last_state,
        (5, 5),
        (0.5, 7),
        1000,
        20,
        0.02,
        disturbance_std=0.08,
        has_smooth_inputs=True,
        sensor_limit=9.8,
    ),
    "disturbed tanks": Plant(compute_tank_rates, read_last_state, (4, 4), (1, 4), 800, 12, 0.03, 0.1),
    "tanks with a slow pump": Plant(
        compute_lagged_tank_rates, read_last_state, (2, 4, 4), (1, 4), 1200, 25, 0.03, 0.02
    ),
    "mixer": Plant(compute_mixer_rates, read_last_state, (0.5, 0.5), (0.3, 1.5), 800, 15, 0.004, 0.02),
    "stirred reactor": Plant(compute_reactor_rates, read_last_state, (0.2, 1), (-1, 1.5), 1500, 30, 0.02, 0.02),
    "saturating valve": Plant(compute_valve_rates, read_last_state, (0, 0), (-1, 1), 800, 15, 0.02),
    "pendulum": Plant(compute_pendulum_rates, read_first_state, (0, 0), (-0.68, 0.68), 2000, 12, 0.02, 0.01),
    "radiative heater": Plant(compute_heater_rates, read_last_state, (1.5, 1.5), (0, 1), 600, 25, 0.01, 0.01),
    "tanks under PI": Plant(
        compute_tank_rates,
        read_last_state,
        (4, 4),
        (0, 6),
        2000,
        120,
        0.03,
        0.08,
        controller=Controller(0.5, 0.012, (1, 8)),
    ),
    "valve under PI": Plant(
        compute_equal_percentage_rates,
        read_last_state,
        (0.3, 0.3),
        (0, 1),
        1000,
        60,
        0.005,
        0.01,
        controller=Controller(1.0, 0.07, (0.15, 0.85)),
    ),
}
HELD_OUT_PLANTS = {
    "dead zone": Plant(compute_dead_zone_rates, read_last_state, (0,), (-1, 1), 700, 15, 0.02, 0.01),
    "van de Vusse reactor": Plant(compute_van_de_vusse_rates, read_last_state, (3, 1), (0.6, 2.5), 1200, 20, 0.005),
    "coupled tanks": Plant(
        compute_coupled_tank_rates, lambda *levels: levels, (4, 4), (0.8, 4), 1500, 30, 0.05, 0.05, input_count=2
    ),
    "vehicle with drag": Plant(
        compute_vehicle_rates, read_first_state, (0.5, 0.5), (0, 1), 3000, 20, 0.01, 0.02, has_smooth_inputs=True
    ),
    "exchanger under PI": Plant(
        compute_exchanger_rates,
        read_last_state,
        (0.6, 0.3),
        (0.05, 2),
        1500,
        70,
        0.002,
        0.01,
        controller=Controller(3.0, 0.2, (0.15, 0.42)),
    ),
}

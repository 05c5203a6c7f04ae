"""Write the simulated heater logs in examples/, in the format of a European data logger."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
ROW_COUNT = 720  # of one minute each
POWER_GAIN, FAN_GAIN = 0.5, -0.15  # °C per percent
PLATE_TIME_CONSTANT, SENSOR_TIME_CONSTANT = 12.0, 3.0  # minutes


def apply_lag(values, time_constant):
    """Start at the equilibrium of the first value."""
    pole = np.exp(-1 / time_constant)
    return values[0] + lfilter([0, 1 - pole], [1, -pole], values - values[0])


def draw_steps(rng, step_length):
    """Return levels from 0 to 100 percent, in a random order."""
    levels = np.linspace(0, 100, ROW_COUNT // step_length).astype(int)
    return rng.permutation(levels).repeat(step_length)


def simulate_log(start, seed):
    rng = np.random.default_rng(seed)
    power, fan = (draw_steps(rng, step_length) for step_length in (24, 45))
    heat_flow = POWER_GAIN * power + FAN_GAIN * fan + 2.0 * rng.normal(size=ROW_COUNT)
    temperature = 35 + apply_lag(apply_lag(heat_flow, PLATE_TIME_CONSTANT), SENSOR_TIME_CONSTANT)
    temperature += 0.3 * rng.normal(size=ROW_COUNT)
    temperature[rng.choice(ROW_COUNT, 6)] = np.nan
    times = pd.date_range(start, periods=ROW_COUNT, freq="min")
    return pd.DataFrame({"time": times, "power": power, "fan": fan, "temperature": temperature.round(1)})


if __name__ == "__main__":
    options = {"sep": ";", "decimal": ",", "na_rep": "Bad", "date_format": "%d.%m.%Y %H:%M", "index": False}
    for seed, (name, start) in enumerate({"heater": "2025-03-17 06:00", "heater_test": "2025-03-18 06:00"}.items()):
        simulate_log(start, seed).to_csv(EXAMPLES_DIRECTORY / f"{name}.csv", **options)
    pd.DataFrame({"power": [80] * 30 + [20] * 30, "fan": 50}).to_csv(EXAMPLES_DIRECTORY / "heater_plan.csv", **options)

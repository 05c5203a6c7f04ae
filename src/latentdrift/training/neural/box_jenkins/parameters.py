"""The parameters of one output's Box–Jenkins model on which that output depends nonlinearly.

A denominator is given by the log rates of its Schwarz form: a continuous system in which the first rate damps the
first state, and each later rate couples two neighbouring states. Positive rates give every stable denominator and no
other, and the states are orthonormal under white noise.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import expm

type LogRates = tuple[float, ...]  # per model step


class Path(NamedTuple):
    """The transfer function from one input. Without rates, the input has no dynamic effect."""

    log_rates: LogRates = ()
    delay: float = 0.0  # in model steps; a fraction interpolates between two rows
    has_zeros: bool = False  # if so, the output reads every state, and otherwise only the last

    @property
    def read_states(self) -> range:
        return range(len(self.log_rates))[0 if self.has_zeros else -1 :]


class Disturbance(NamedTuple):
    """A transfer function from white noise, whose states have a variance of 1."""

    log_rates: LogRates = ()
    arcsinh_weights: tuple[float, ...] = ()  # of the states in the output, relative to the sensor noise


class LoadStep(NamedTuple):
    """One change of an unmeasured load, to which the output responds with a first-order lag."""

    log_rate: float
    row: float


class OutputModel(NamedTuple):
    paths: tuple[Path, ...]  # [U]
    disturbance: Disturbance
    load_steps: tuple[LoadStep, ...] = ()
    has_trend: bool = False  # whether the load also changes at a constant rate

    @property
    def has_load_changes(self) -> bool:
        return bool(self.load_steps) or self.has_trend

    def replace_path(self, index: int, path: Path) -> OutputModel:
        return self._replace(paths=(*self.paths[:index], path, *self.paths[index + 1 :]))


@lru_cache(64)
def discretise_rates(log_rates: LogRates) -> tuple[np.ndarray, np.ndarray]:
    """Return A and b for one model step with a held input."""
    order = len(log_rates)
    generator = np.zeros((order + 1, order + 1))
    if order:
        generator[:order, :order], generator[0, order] = (
            _build_state_matrix(log_rates),
            np.sqrt(2 * np.exp(log_rates[0])),
        )
    step = expm(generator)
    return step[:order, :order].copy(), step[:order, order].copy()


def add_pole(log_rates: LogRates, rate: float) -> LogRates:
    """Multiply the denominator by `s + rate`. The first column of its Routh array gives the new rates."""
    polynomial = np.polymul(np.poly(_build_state_matrix(log_rates)).real if log_rates else [1], [1, rate])
    upper, lower, column = polynomial[0::2], polynomial[1::2], [1.0]
    while len(lower):
        column.append(lower[0])
        upper, lower = lower, upper[1:] - upper[0] / lower[0] * np.pad(lower[1:], (0, len(upper) - len(lower)))
    logs = np.log(np.abs(column))
    return float(logs[1]), *((logs[2:] - logs[:-2]) / 2).tolist()


def remove_fast_pole(log_rates: LogRates) -> LogRates:
    """Put the first state at its steady state."""
    return (2 * log_rates[1] - log_rates[0], *log_rates[2:]) if len(log_rates) > 1 else ()


def _build_state_matrix(log_rates: LogRates) -> np.ndarray:
    rates = np.exp(log_rates)
    matrix = np.diag(rates[1:], -1) - np.diag(rates[1:], 1)
    matrix[0, 0] = -rates[0]
    return matrix

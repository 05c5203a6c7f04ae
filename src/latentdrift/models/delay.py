"""The dead time of a model's inputs, as states that store their recent values."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_STENCIL_RADIUS = 5  # in states; a fractional shift has an order of accuracy of twice this, plus 1


class Tap(NamedTuple):
    input_index: int
    delay: int  # in model steps


class DelayLine(NamedTuple):
    """Its states are `u[k−1] … u[k−d]` for each input in turn, where d is the input's longest delay."""

    taps: tuple[Tap, ...]
    lengths: tuple[int, ...]  # [U]

    @classmethod
    def build_from_taps(cls, taps: Sequence[Sequence[int]], input_count: int) -> DelayLine:
        lengths = [max((delay for index, delay in taps if index == other), default=0) for other in range(input_count)]
        return cls(tuple(Tap(*tap) for tap in taps), tuple(lengths))

    def read_taps(self, states: Tensor, u: Tensor) -> Tensor:
        """Return [B, N, taps], from the line's states [B, N, sum(lengths)] and the inputs [B, 1 or N, U]."""
        return self._select_taps(self._split_histories(states, u))

    def shift_states(self, states: Tensor, u: Tensor, step_ratio: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the states after `step_ratio` model steps (at most 2; None is 1), and each tap's mean over that time.

        It is a finite-volume scheme, so the mean delay is exact. Linear interpolation would blur a delay of d steps
        over about √d of them.
        """
        histories = self._split_histories(states, u)
        if step_ratio is None:
            return torch.cat([history[..., :-1] for history in histories], -1), self._select_taps(histories)
        mean_flows = [_compute_mean_flows(history, step_ratio) for history in histories]
        net_flows = torch.cat([flows[..., :-1] - flows[..., 1:] for flows in mean_flows], -1)
        return states + step_ratio * net_flows, self._select_taps(mean_flows)

    def _select_taps(self, histories: list[Tensor]) -> Tensor:
        return torch.cat([histories[index][..., delay : delay + 1] for index, delay in self.taps], -1)

    def _split_histories(self, states: Tensor, u: Tensor) -> list[Tensor]:
        """Return `u[k] … u[k−d]` for each input."""
        u = u.expand(*states.shape[:-1], -1)
        return [
            torch.cat([u[..., index : index + 1], states[..., end - length : end]], -1)
            for index, (length, end) in enumerate(zip(self.lengths, accumulate(self.lengths), strict=True))
        ]


def _compute_mean_flows(history: Tensor, step_ratio: Tensor) -> Tensor:
    """Return the mean over `step_ratio` model steps of the input that leaves each entry of `history`."""
    length, radius = history.shape[-1] - 1, _STENCIL_RADIUS
    padded = torch.cat([*[history[..., :1]] * radius, history, *[history[..., -1:]] * radius], -1)

    def interpolate_flows(fraction: Tensor) -> Tensor:
        weights = [sum(value * fraction**power for power, value in enumerate(row)) for row in _FLOW_COEFFICIENTS]
        flows = sum(weight * padded[..., start : start + length] for start, weight in enumerate(weights, 1))
        return torch.cat([history[..., :1], flows], -1)  # type: ignore[list-item]

    # After a whole step, each entry holds its predecessor's value.
    excess = (step_ratio - 1).clamp(0, 1)
    later_flows = torch.cat([history[..., :1], interpolate_flows(excess)[..., :-1]], -1)
    first_flows = interpolate_flows(step_ratio.clamp(max=1))
    return first_flows + excess / (1 + excess) * (later_flows - first_flows)


def _solve_flow_coefficients() -> list[list[float]]:
    """Return [stencil entries, powers of r] for the mean over [−r, 0] of a polynomial with the entries as its means.

    The central entry is the mean over [−1, 0].
    """
    upper_bounds, powers = np.arange(-_STENCIL_RADIUS, _STENCIL_RADIUS + 1)[:, None], np.arange(2 * _STENCIL_RADIUS + 1)
    integrals = upper_bounds ** (powers + 1) - (upper_bounds - 1) ** (powers + 1)
    return (np.linalg.inv(integrals).T * (-1) ** powers).tolist()


_FLOW_COEFFICIENTS = _solve_flow_coefficients()

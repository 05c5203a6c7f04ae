"""Two cascaded tanks that can overflow."""

import torch
from torch import Tensor

from latentdrift.settings.controlled_systems import TanksSettings
from latentdrift.systems.controlled import ControlledSystem

SETPOINT = 5.0  # of the lower level, in the system's own cost
_OVERFLOW_FRACTION = 0.5  # of the upper tank's overflow, which falls into the lower tank
_MIN_LEVEL = 1e-4  # keeps the derivative of the outflow finite


class CascadedTanks(ControlledSystem):
    """A pump fills the upper tank, which drains into the lower one. The states are the levels; the lower is read."""

    Settings = TanksSettings
    settings: TanksSettings
    observed = (1,)
    noise_factors = 1.0, 1.0
    initial_mean = 3.0, 3.0
    initial_std = 0.7, 0.7
    mean_hold_length = 15
    change_weight = 0.02

    @property
    def input_bounds(self) -> tuple[list[float], list[float]]:
        return [0.0], [self.settings.max_input]

    def advance_state(self, x: Tensor, u: Tensor, dt: Tensor) -> Tensor:
        settings, root_levels = self.settings, x.clamp(min=_MIN_LEVEL).sqrt()
        upper_outflow = settings.upper_outlet * root_levels[..., :1]
        lower_outflow = settings.lower_outlet * (1 + settings.drift) * root_levels[..., 1:]
        upper_level = x[..., :1] + (settings.pump_gain * u - upper_outflow) * dt
        overflow = (upper_level - settings.height).clamp(min=0)
        lower_level = x[..., 1:] + (upper_outflow - lower_outflow) * dt + _OVERFLOW_FRACTION * overflow
        return torch.cat([upper_level, lower_level], -1).clamp(0, settings.height)

    def compute_output_cost(self, y: Tensor, u: Tensor) -> Tensor:
        return (y[..., 0] - SETPOINT) ** 2

"""What a learned model knows about its own error, for the bands of its forecasts."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

BIN_RATIO = 4  # the bins of the horizon start at 1, 4, 16, … rows


class ModelError(nn.Module):
    parameter_deviations: Tensor  # [draws, P]: samples of the error in the drift's and decoder's flattened parameters
    band_scales: Tensor  # [horizon bins, M]: factors on the band's width
    offset_count: Tensor  # of the last states, whose noise only sets the speed at which a filter adapts them

    def __init__(self, draw_count: int, parameter_count: int, output_count: int, bin_count: int = 1) -> None:
        super().__init__()
        self.register_buffer("parameter_deviations", torch.zeros(draw_count, parameter_count))
        self.register_buffer("band_scales", torch.ones(bin_count, output_count))
        self.register_buffer("offset_count", torch.tensor(0))

    def remove_offset_noise(self, process_variance: Tensor) -> Tensor:
        """Return the part of `process_variance` that was fitted to the plant."""
        fitted_count = len(process_variance) - int(self.offset_count)
        return pad(process_variance[:fitted_count], (0, int(self.offset_count)))

    def get_band_scales(self, horizons: np.ndarray) -> np.ndarray:
        """Return the factors [rows, M] for positive `horizons` [rows]."""
        scales = self.band_scales.numpy(force=True)
        log_bin_horizons = np.log(compute_bin_horizons(len(scales)))
        return np.column_stack([np.interp(np.log(horizons), log_bin_horizons, column) for column in scales.T])


def find_horizon_bins(horizons: np.ndarray) -> np.ndarray:
    return (np.log2(horizons) / np.log2(BIN_RATIO)).astype(int)


def compute_bin_horizons(bin_count: int) -> np.ndarray:
    """Return the geometric centre of each bin, in rows."""
    return BIN_RATIO ** (np.arange(bin_count) + 0.5)

"""Helpers of the reader tests."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from latentdrift import FileSettings, read_files

SAMPLE_DIRECTORY = Path(__file__).parent / "files"
# The samples that most files in SAMPLE_DIRECTORY contain, each in its own layout.
REFERENCE_FRAME = pd.read_csv(SAMPLE_DIRECTORY / "newest.csv")[::-1].reset_index(drop=True)
REFERENCE_VALUES = REFERENCE_FRAME[["flow", "level"]].to_numpy()


def read_sample(name, **settings):
    return read_files(SAMPLE_DIRECTORY / f"{name}.csv", FileSettings(**settings))


def read_contents(contents, training=None, **settings):
    """Write text, bytes or a data frame to a CSV file, and read it."""
    if isinstance(contents, pd.DataFrame):
        contents = contents.to_csv(index=False)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.csv")
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_files(path, FileSettings(**settings), training)


def create_frame(row_count=30, **columns):
    """Return `columns`, followed by a noisy output `y`."""
    return pd.DataFrame({**columns, "y": np.random.default_rng(0).normal(size=row_count).round(3)})

"""The error policy for every call into Weights & Biases."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def suppress_wandb_errors() -> Iterator[None]:
    """Log an exception as a warning, so that a W&B failure never costs the job's results."""
    try:
        yield
    except Exception as error:
        log.warning("A Weights & Biases call failed, and the job continues: %s", error)

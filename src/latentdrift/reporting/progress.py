"""Progress bars on standard error, with a total and the remaining time."""

from tqdm import tqdm

type ProgressBar = tqdm

DELAY_SECONDS = 2.0  # shorter work prints nothing


def create_progress_bar(description: str, total: int, unit: str, *, is_enabled: bool = True) -> ProgressBar:
    """Return a bar to use as a context manager. On exit it ends its line, so that an error starts on a new one."""
    options = {} if is_enabled else {"disable": True}  # an explicit False would override TQDM_DISABLE
    return tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        unit_scale=total >= 10_000,
        delay=DELAY_SECONDS,
        mininterval=0.5,
        **options,
    )

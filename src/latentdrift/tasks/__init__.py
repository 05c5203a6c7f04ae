"""One module for each `task=` option, and the `Job` that each receives."""

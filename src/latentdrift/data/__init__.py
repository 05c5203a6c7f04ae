"""File readers, and the time grid and scaling of a series."""

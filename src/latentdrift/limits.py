"""Sizes past which a job is refused before it allocates. docs/limits.md lists them."""

ROWS = 20_000_000
COLUMNS = 1_000
CELLS = 200_000_000
LATENT_SIZE = 256
PARTICLES = 10_000_000
PARTICLE_VALUES = 400_000_000  # numbers held for the particles of one trajectory, or kept over a run
GAP_STEPS = 10_000  # model steps between two rows
FILE_BYTES = 5_000_000_000
WINDOW = 2_000  # lags, or rows of a training horizon
WIDTH = 4_096  # of a network's layer

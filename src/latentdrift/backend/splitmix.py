"""The constants of the SplitMix64 generator and the layout of its counters, which all backends share."""

INCREMENT = 0x9E3779B97F4A7C15
MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
SHIFTS = 30, 27, 31

STREAM_COUNT = 8  # counters for each step
RESAMPLING_STREAM = STREAM_COUNT - 1

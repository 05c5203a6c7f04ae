"""The recursive noise-corrected estimator and the tracker built on it.

Shapes: L rows of a block, M outputs, U inputs, F features, r states.

A class with state has `encode_state` and `restore_state`, whose literal keys are part of the stored formats.
Neither copies its arrays.
"""

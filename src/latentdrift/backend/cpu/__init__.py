"""The Numba backend: an interpreter of the IR, whose kernels are compiled once for each precision.

A lane is one particle's position in the row of memory that holds a per-particle value.
"""

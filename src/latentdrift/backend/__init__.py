"""The execution boundary. Code outside this package imports from here only; see docs/architecture.md.

A step is a pure torch function. The eager backend calls it for each row. The compiled backends call it once on
traced tensors, and execute the resulting IR with Numba on the CPU or with Triton on a GPU.
"""

from latentdrift.backend.interface import Carry, Schedule
from latentdrift.backend.ir import Perceptron
from latentdrift.backend.linalg import compute_cholesky, matvec, solve_triangular
from latentdrift.backend.primitives import (
    ACTIVATIONS,
    cache_invariants,
    call_in_torch,
    call_traced,
    compute_value_and_jacobian,
    compute_weighted_outer_sum,
    compute_weighted_sum,
    convert_to_indices,
    evaluate_perceptron,
    exponentiate_log_weights,
    gather_particles,
    get_particle_indices,
    is_known_equal,
    is_traced,
    lift_parameter,
    resample_systematic,
    select_branch,
)
from latentdrift.backend.random import RandomSource, RandomStream, draw_trajectory_keys
from latentdrift.backend.scan import Backend, Scan
from latentdrift.backend.symbolic import Parameters, map_over_parameter_sets
from latentdrift.backend.trees import Array, convert_to_numpy, map_leaves

__all__ = [
    "ACTIVATIONS",
    "Array",
    "Backend",
    "Carry",
    "Parameters",
    "Perceptron",
    "RandomSource",
    "RandomStream",
    "Scan",
    "Schedule",
    "cache_invariants",
    "call_in_torch",
    "call_traced",
    "compute_cholesky",
    "compute_value_and_jacobian",
    "compute_weighted_outer_sum",
    "compute_weighted_sum",
    "convert_to_indices",
    "convert_to_numpy",
    "draw_trajectory_keys",
    "evaluate_perceptron",
    "exponentiate_log_weights",
    "gather_particles",
    "get_particle_indices",
    "is_known_equal",
    "is_traced",
    "lift_parameter",
    "map_leaves",
    "map_over_parameter_sets",
    "matvec",
    "resample_systematic",
    "select_branch",
    "solve_triangular",
]

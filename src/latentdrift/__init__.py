"""Learn latent dynamics from noisy sensor logs and track them under drift.

The imports are lazy, so that the command starts without torch.
"""

lazy from latentdrift.checkpoint import Checkpoint
lazy from latentdrift.data.files import read_files
lazy from latentdrift.distributions import Gaussian
lazy from latentdrift.errors import LatentDriftError
lazy from latentdrift.export.linearisation import linearize_model
lazy from latentdrift.filters.adaptive import AdaptiveFilter
lazy from latentdrift.filters.batch import compute_log_likelihood, run_filter, run_parameter_sets
lazy from latentdrift.filters.collectors import ParticleHistory
lazy from latentdrift.filters.estimate import Estimate
lazy from latentdrift.filters.forecast import forecast
lazy from latentdrift.filters.geometric import ConsistentFilter, ProjectedFilter
lazy from latentdrift.filters.kalman import EnsembleKalmanFilter, ExtendedKalmanFilter
lazy from latentdrift.filters.particle import BootstrapFilter
lazy from latentdrift.fitting.estimation import fit_parameters
lazy from latentdrift.models.base import StateSpaceModel
lazy from latentdrift.models.linear import LinearModel
lazy from latentdrift.planning.controller import FilterLostError, MPPIController
lazy from latentdrift.planning.optimizer import NoFiniteCostError
lazy from latentdrift.recursive.estimator import RecursiveEstimator
lazy from latentdrift.recursive.stream import Stream
lazy from latentdrift.series import Series
lazy from latentdrift.settings.data import FileSettings
lazy from latentdrift.smoothers.batch import run_smoother
lazy from latentdrift.systems.base import System
lazy from latentdrift.systems.controlled import ControlledSystem
lazy from latentdrift.systems.lorenz import Lorenz63, Lorenz96
lazy from latentdrift.systems.pendulums import CartPole, Pendulum
lazy from latentdrift.systems.simulate import simulate
lazy from latentdrift.systems.tanks import CascadedTanks
lazy from latentdrift.training.dataset import split
lazy from latentdrift.training.neural import NeuralLearner
lazy from latentdrift.training.recursive import RecursiveLearner

__all__ = [
    "AdaptiveFilter",
    "BootstrapFilter",
    "CartPole",
    "CascadedTanks",
    "Checkpoint",
    "ConsistentFilter",
    "ControlledSystem",
    "EnsembleKalmanFilter",
    "Estimate",
    "ExtendedKalmanFilter",
    "FileSettings",
    "FilterLostError",
    "Gaussian",
    "LatentDriftError",
    "LinearModel",
    "Lorenz63",
    "Lorenz96",
    "MPPIController",
    "NeuralLearner",
    "NoFiniteCostError",
    "ParticleHistory",
    "Pendulum",
    "ProjectedFilter",
    "RecursiveEstimator",
    "RecursiveLearner",
    "Series",
    "StateSpaceModel",
    "Stream",
    "System",
    "compute_log_likelihood",
    "fit_parameters",
    "forecast",
    "linearize_model",
    "read_files",
    "run_filter",
    "run_parameter_sets",
    "run_smoother",
    "simulate",
    "split",
]

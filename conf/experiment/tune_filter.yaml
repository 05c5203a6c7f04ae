# @package _global_
# Tune the projection's ridge with Optuna, on the state RMSE: latentdrift -m experiment=tune_filter
defaults:
  - override /task: filter
  - override /model: known
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: minimize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      filter.tau: tag(log, interval(1, 1000))

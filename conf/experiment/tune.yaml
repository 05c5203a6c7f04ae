# @package _global_
# Tune the recursive estimator with Optuna, on validation data: latentdrift -m experiment=tune
defaults:
  - override /task: train
  - override /data: switched_linear
  - override /model: recursive_ssm
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: minimize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      estimator.c: tag(log, interval(0.1, 10))
      estimator.gamma: interval(0.99, 0.9999)
      estimator.ridge: tag(log, interval(1e-6, 1e-1))

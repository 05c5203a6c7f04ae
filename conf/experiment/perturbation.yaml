# @package _global_
# Learn Lorenz-96 from nominal trajectories, perturb the plant, and test the five claims.
defaults:
  - override /task: perturbation_study
  - override /data: lorenz96
  - override /model: mlp

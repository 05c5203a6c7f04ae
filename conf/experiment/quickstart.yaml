# @package _global_
# Simulate Lorenz-96, learn its dynamics, and compare three filters on new trajectories.
defaults:
  - override /task: compare
  - override /data: lorenz96
  - override /model: mlp

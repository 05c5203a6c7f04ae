# @package _global_
# Track plants whose noise and then dynamics change, against two baselines, and test the three claims.
defaults:
  - override /task: switching_study
  - override /data: switched_linear
  - override /model: recursive_ssm

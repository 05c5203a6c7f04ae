# @package _global_
# Control a pendulum that drifts and tanks with a bound on their level, and test the two claims.
defaults:
  - override /task: planning_study
  - override /data: pendulum
  - override /model: known

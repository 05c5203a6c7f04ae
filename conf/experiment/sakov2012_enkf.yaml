# @package _global_
# DAPPER's sakov2012 with the ensemble Kalman filter. DAPPER's time_averaged_rmse is 0.56.
defaults:
  - override /task: filter
  - override /data: lorenz63
  - override /model: known
  - override /filter: enkf

data:
  dt: 0.01
  observe_every: 25
  trajectories: 8
  steps: 1001
  process_noise: 0.0
  sensor_noise: 2.0
  observed: null
  x0_mean: [1.509, -1.531, 25.46]
  x0_variance: 2.0
task:
  warmup: 64  # 16 time units
filter:
  particles: 100
  inflation: 1.01
objective: time_averaged_rmse

# @package _global_
# DAPPER's sakov2008 with the ensemble Kalman filter. DAPPER's time_averaged_rmse is 0.22.
defaults:
  - override /task: filter
  - override /data: lorenz96
  - override /model: known
  - override /filter: enkf

data:
  size: 40
  forcing: 8.0
  dt: 0.05
  trajectories: 8
  steps: 1001
  process_noise: 0.0
  sensor_noise: 1.0
  observed: null
  x0_mean: [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
            0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
  x0_variance: 0.001
task:
  warmup: 400  # 20 time units
filter:
  particles: 40
  inflation: 1.06
objective: time_averaged_rmse

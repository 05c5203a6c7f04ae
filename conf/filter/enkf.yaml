defaults:
  - /settings/EnsembleSettings@_here_
  - _self_
_target_: latentdrift.filters.kalman.EnsembleKalmanFilter

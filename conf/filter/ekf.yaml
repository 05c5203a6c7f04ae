defaults:
  - /settings/FilterSettings@_here_
  - _self_
_target_: latentdrift.filters.kalman.ExtendedKalmanFilter

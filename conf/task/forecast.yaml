defaults:
  - /settings/ForecastSettings@_here_
  - _self_
_target_: latentdrift.tasks.forecast.run

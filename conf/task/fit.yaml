defaults:
  - /settings/FitSettings@_here_
  - _self_
_target_: latentdrift.tasks.fit.run

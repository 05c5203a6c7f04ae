defaults:
  - /settings/SmoothSettings@_here_
  - _self_
_target_: latentdrift.tasks.smooth.run

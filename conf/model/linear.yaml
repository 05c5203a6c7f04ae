defaults:
  - /settings/LinearSettings@_here_
  - _self_
_target_: latentdrift.models.linear.LinearModel

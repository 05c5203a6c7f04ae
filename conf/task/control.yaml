defaults:
  - /settings/ControlSettings@_here_
  - _self_
_target_: latentdrift.tasks.control.run

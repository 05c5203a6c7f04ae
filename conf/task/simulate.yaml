defaults:
  - /settings/NoSettings@_here_
  - _self_
_target_: latentdrift.tasks.simulate.run

defaults:
  - /settings/CompareSettings@_here_
  - _self_
_target_: latentdrift.tasks.compare.run

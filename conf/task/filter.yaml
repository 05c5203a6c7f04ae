defaults:
  - /settings/FilterTaskSettings@_here_
  - _self_
_target_: latentdrift.tasks.filter.run

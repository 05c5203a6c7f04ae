defaults:
  - /settings/PerturbSettings@_here_
  - _self_
_target_: latentdrift.tasks.perturb.run

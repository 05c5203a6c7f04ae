defaults:
  - /settings/RecursiveSettings@_here_
  - _self_
_target_: latentdrift.training.recursive.RecursiveLearner

defaults:
  - /settings/PlanSettings@_here_
  - _self_
_target_: latentdrift.tasks.plan.run

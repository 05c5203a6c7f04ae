defaults:
  - /settings/PlanningStudySettings@_here_
  - _self_
_target_: latentdrift.tasks.planning_study.run

defaults:
  - /settings/SwitchingStudySettings@_here_
  - _self_
_target_: latentdrift.tasks.switching_study.run

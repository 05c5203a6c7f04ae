defaults:
  - /settings/PerturbationStudySettings@_here_
  - _self_
_target_: latentdrift.tasks.perturbation_study.run

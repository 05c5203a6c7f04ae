defaults:
  - /settings/ReportSettings@_here_
  - _self_
_target_: latentdrift.tasks.report.run

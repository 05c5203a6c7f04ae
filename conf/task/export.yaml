defaults:
  - /settings/ExportSettings@_here_
  - _self_
_target_: latentdrift.tasks.export.run

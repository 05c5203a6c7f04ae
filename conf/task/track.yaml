defaults:
  - /settings/TrackSettings@_here_
  - _self_
_target_: latentdrift.tasks.track.run

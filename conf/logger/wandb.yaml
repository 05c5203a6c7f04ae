defaults:
  - /settings/WandbSettings@_here_
  - _self_

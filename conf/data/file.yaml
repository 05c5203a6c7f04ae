defaults:
  - /settings/FileSettings@_here_
  - _self_

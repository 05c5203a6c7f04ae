defaults:
  - /settings/AdaptiveSettings@_here_
  - _self_
_target_: latentdrift.filters.adaptive.AdaptiveFilter

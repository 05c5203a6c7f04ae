defaults:
  - /settings/ConsistentSettings@_here_
  - _self_
_target_: latentdrift.filters.geometric.ConsistentFilter

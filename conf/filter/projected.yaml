defaults:
  - /settings/ProjectionSettings@_here_
  - _self_
_target_: latentdrift.filters.geometric.ProjectedFilter

defaults:
  - /settings/SwitchedLinearSettings@_here_
  - /settings/SimulationSettings@_here_
  - _self_
_target_: latentdrift.systems.switched.SwitchedLinear
trajectories: 1
steps: 9000

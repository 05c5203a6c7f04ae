defaults:
  - /settings/SwitchedLorenzSettings@_here_
  - /settings/SimulationSettings@_here_
  - _self_
_target_: latentdrift.systems.switched.SwitchedLorenz63
trajectories: 1
steps: 9000

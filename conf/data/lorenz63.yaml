defaults:
  - /settings/Lorenz63Settings@_here_
  - /settings/SimulationSettings@_here_
  - _self_
_target_: latentdrift.systems.lorenz.Lorenz63

defaults:
  - /settings/Lorenz96Settings@_here_
  - /settings/SimulationSettings@_here_
  - _self_
_target_: latentdrift.systems.lorenz.Lorenz96

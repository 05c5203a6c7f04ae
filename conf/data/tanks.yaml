defaults:
  - /settings/TanksSettings@_here_
  - /settings/SimulationSettings@_here_
  - _self_
_target_: latentdrift.systems.tanks.CascadedTanks
trajectories: 10
steps: 500

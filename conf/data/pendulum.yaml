defaults:
  - /settings/PendulumSettings@_here_
  - /settings/SimulationSettings@_here_
  - _self_
_target_: latentdrift.systems.pendulums.Pendulum
trajectories: 500
steps: 40

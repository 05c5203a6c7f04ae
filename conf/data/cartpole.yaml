defaults:
  - /settings/CartPoleSettings@_here_
  - /settings/SimulationSettings@_here_
  - _self_
_target_: latentdrift.systems.pendulums.CartPole
trajectories: 400
steps: 50

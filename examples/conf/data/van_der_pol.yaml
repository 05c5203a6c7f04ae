defaults:
  - /settings/SystemSettings@_here_
  - /settings/SimulationSettings@_here_
  - _self_
_target_: oscillator.VanDerPol
mu: 1.5
observed: [0]
process_noise: 0.1
trajectories: 8

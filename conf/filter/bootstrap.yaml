defaults:
  - /settings/ParticleSettings@_here_
  - _self_
_target_: latentdrift.filters.particle.BootstrapFilter

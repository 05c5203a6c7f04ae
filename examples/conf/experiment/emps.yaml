# @package _global_
defaults:
  - override /task: fit
  - override /data: file
  - override /model: carriage

data:
  path: ${oc.env:LATENTDRIFT_DATA}/emps/DATA_EMPS.mat
  inputs: [vir]
  outputs: [qm]
  dt: 0.001
task:
  parameters: [mass, viscous_friction, dry_friction, offset, "diffusion[1]", sensor_variance]
  bounds: {mass: [0, null]}

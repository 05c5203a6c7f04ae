# @package _global_
defaults:
  - override /task: fit
  - override /data: file
  - override /model: tanks

data:
  path: ${oc.env:LATENTDRIFT_DATA}/cascaded_tanks/dataBenchmark.csv
  inputs: [uEst]
  outputs: [yEst]
  dt: 4
task:
  parameters:
    - pump_gain
    - upper_drain
    - upper_loss
    - lower_drain
    - lower_loss
    - outlet_level
    - area_ratio
    - overflow_gain
    - sensor_variance

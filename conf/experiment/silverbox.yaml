# @package _global_
# The Silverbox benchmark, with a longer refinement. Set the file with data.path=SNLS80mV.csv.
defaults:
  - override /task: train
  - override /data: file

data:
  inputs: [V1]
  outputs: [V2]
  rows: [40650, 105712]
trainer:
  patience: 30

# @package _global_
defaults:
  - override /task: compare
  - override /data: van_der_pol
  - override /model: spring

task:
  filters: [ekf, consistent]

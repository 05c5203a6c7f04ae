# Baseline: a transition on all the features, trained by gradient and then frozen.
defaults:
  - recursive_ssm
  - _self_
noise: none
predict_from: encoder
transition: scratch

# Baseline: online PCA and regression, with no noise correction.
defaults:
  - recursive_ssm
  - _self_
noise: none
rank_rule: calibrated
predict_from: encoder

# The method's original description: the raw residual as the noise, and prediction from the encoder.
# For its uncorrected regression, add estimator.unshrink=false estimator.keep=1.
defaults:
  - recursive_ssm
  - _self_
noise: residual
predict_from: encoder

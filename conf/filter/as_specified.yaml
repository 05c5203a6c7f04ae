# The consistent filter with the choices of the method's original description.
defaults:
  - consistent
  - _self_
rate: difference
jacobian_at: state
tau: 1.0
covariance: transition
recovery: null
smoothing: 0

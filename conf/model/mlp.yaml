defaults:
  - /settings/NeuralSettings@_here_
  - _self_
_target_: latentdrift.training.neural.NeuralLearner

# Lightning callbacks for every training stage. Add your own with +callbacks.NAME._target_=my_module.MyCallback.
estimator_update:
  _target_: latentdrift.training.recursive.callbacks.EstimatorUpdateCallback

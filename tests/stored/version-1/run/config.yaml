seed: 0
ckpt_path: null
device: cpu
precision: auto
threads: null
objective: null
trainer:
  max_epochs: 150
  max_steps: null
  patience: 10
  learning_rate: 0.01
  batch_size: 256
  refit: true
  resume: true
  accelerator: cpu
  enable_progress_bar: true
estimator:
  gamma: null
  interval: 25
  c: 1.0
  threshold: null
  keep: null
  ridge: 0.0001
  epsilon: 0.0001
  unshrink: true
task:
  _target_: latentdrift.tasks.simulate.run
data:
  dt: 0.02
  process_noise: 1.0
  sensor_noise: 0.01
  observed:
  - 0
  - 2
  sensor: linear
  scale: 1.0
  x0_mean: null
  x0_variance: 1.0
  sigma: 10.0
  rho: 28.0
  beta: 2.6666666666666665
  trajectories: 1
  steps: 5
  observe_every: 1
  prior_std: 0.3
  _target_: latentdrift.systems.lorenz.Lorenz63
model:
  hidden: null
  decoder_hidden: null
  activation: silu
  integrator: euler
  diffusion: auto
  process_noise: null
  latent_size: null
  lags: null
  horizon: null
  members: null
  _target_: latentdrift.training.neural.NeuralLearner
filter:
  gate: 10.0
  recovery: 3.5
  particles: 256
  resample_below: 0.5
  jitter: null
  smoothing: null
  rate: innovation
  jacobian_at: prediction
  tau: null
  covariance: posterior
  inflation: 1.0
  _target_: latentdrift.filters.geometric.ConsistentFilter
logger: {}

# Defaults live in src/latentdrift/settings; each `settings/…` entry includes a typed dataclass.
defaults:
  - settings/JobSettings@_global_
  - settings/TrainerSettings@trainer
  - settings/EstimatorSettings@estimator
  - _self_
  - task: train
  - data: lorenz96
  - model: mlp
  - filter: consistent
  - callbacks: default
  - logger: wandb
  - experiment: null
  - override hydra/job_logging: stdout

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/sweep-${now:%H-%M-%S-%f}
  # The job writes its own configuration and log, so that a failed run overwrites nothing.
  output_subdir: null
  job:
    name: latentdrift
    chdir: false
  callbacks:
    monitor_sweep:
      _target_: latentdrift.cli.sweep.SweepCallback
  help:
    app_name: latentdrift
    template: |
      latentdrift learns latent dynamics from sensor logs and tracks them under drift.

        latentdrift experiment=quickstart
        latentdrift task=train data=file data.path=log.csv data.inputs=[u] data.outputs=[y] hydra.run.dir=run
        latentdrift task=filter ckpt_path=run data=file data.path=new.csv
        latentdrift -m task=filter model=known filter=bootstrap,consistent seed=0,1

      Choose with group=option:

      $APP_CONFIG_GROUPS
      Override with key=value. The settings of this selection:

      $CONFIG

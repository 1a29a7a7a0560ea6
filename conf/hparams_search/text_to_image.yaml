# @package _global_
defaults:
  - override /recipe: text_to_image
  - override /hydra/sweeper: optuna
  - _self_

data:
  valid_share: 0.1 # on training images, the trial that overfits most would win

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1 # trials proposed at once; raise it with a parallel launcher
    sampler:
      seed: 0 # the same command then proposes the same trials, and so resumes the search
    params:
      optim.lr: tag(log, interval(2e-5, 2e-3))
      model.lora_rank: choice(4, 16, 64)

# @package _global_
defaults:
  - override /recipe: whisper
  - override /hydra/sweeper: optuna
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 10
    n_jobs: 1 # trials proposed at once; raise it with a parallel launcher
    sampler:
      seed: 0 # the same command then proposes the same trials, and so resumes the search
    params:
      optim.lr: tag(log, interval(3e-6, 1e-4))
      augment.time_masks_per_second: interval(0, 1.5)

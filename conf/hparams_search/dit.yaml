# @package _global_
defaults:
  - override /recipe: dit
  - override /hydra/sweeper: optuna
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1 # trials proposed at once; raise it with a parallel launcher
    sampler:
      seed: 0 # the same command then proposes the same trials, and so resumes the search
    params:
      optim.lr: tag(log, interval(3e-4, 1e-1))
      optim.weight_decay: tag(log, interval(1e-3, 0.3))
      schedule.warmup: interval(0.01, 0.2)

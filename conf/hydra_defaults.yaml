# @package _global_
# What `steadytrain train` changes in Hydra's own settings. It comes before any primary config,
# so a `hydra:` section in your files wins over it, and so does the command line.
defaults:
  - _self_
  # Hydra's handlers would replace ours.
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

hydra:
  job:
    name: steadytrain
    chdir: false
  output_subdir: null # a run stores its config and overrides itself
  run:
    dir: runs/${oc.select:recipe.name,run}-${now:%Y%m%d-%H%M%S}
  sweep:
    dir: runs/sweep-${now:%Y%m%d-%H%M%S}

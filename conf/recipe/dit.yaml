# @package _global_
# Each `auto` follows from the images, the run's length and the machine, and is logged.
defaults:
  - _self_
  - /optim: muon
  - /model: dit
  - /data: handwritten_digits

recipe:
  name: dit
  _target_: steadytrain_recipes.dit.Dit

trainer:
  max_steps: 1400
  validate_every: auto
  precision: auto

data:
  batch_size: auto
  flip: auto
  workers: auto

optim:
  lr: auto
  weight_decay: auto

schedule:
  warmup: 0.05
  decay: linear

ema:
  decay: auto

diffusion:
  objective: auto # clean, flow, epsilon or v
  timesteps: logit_normal # or uniform
  shift: auto
  sigma_floor: auto

edges:
  weight: auto

sampling:
  sampler: multistep # multistep, ode, ddim or sde
  steps: 16
  shift: auto
  guidance: auto

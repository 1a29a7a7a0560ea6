# @package _global_
defaults:
  - _self_
  - /optim: muon
  - /model: dit_tiny
  - /data: handwritten_digits

recipe:
  name: dit
  _target_: steadytrain_recipes.dit.Dit

trainer:
  max_steps: 1400
  validate_every: 350

optim:
  lr: 6.0e-3
  weight_decay: 0.01

schedule:
  warmup: 0.05
  decay: linear

ema:
  decay: 0.999

diffusion:
  objective: flow # flow, epsilon or v
  timesteps: logit_normal # or uniform

sampling:
  sampler: multistep # multistep, ode or ddim
  steps: 16
  guidance: 1.0
  guidance_below: 750 # 1000 guides every step

# @package _global_
# DiT-XL/2 on Stable Diffusion's latents, by flow matching, for the 400,000 steps at which papers
# compare models. Not yet trained to the end, and so not tuned.
defaults:
  - override /recipe: dit
  - override /model: dit_xl
  - override /optim: adamw
  - override /data: imagenet256
  - _self_

trainer:
  max_steps: 400000
  validate_every: 10000
  precision: auto

checkpoint:
  every_steps: 5000

vae:
  pretrained: stabilityai/sd-vae-ft-ema

optim:
  lr: 1.0e-4
  weight_decay: 0.0
  betas: [0.9, 0.999]

schedule:
  warmup: 0.0
  final: 1.0

ema:
  decay: 0.9999

diffusion:
  timesteps: uniform

sampling:
  steps: 250
  guidance: 1.5
  guidance_below: 1000

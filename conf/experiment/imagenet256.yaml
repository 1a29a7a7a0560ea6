# @package _global_
# SiT-XL/2 with REPA (Yu and others, 2025) on Stable Diffusion's latents, for the 400,000 steps at
# which papers compare models. Not yet trained to the end, and so not tuned.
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

repa:
  teacher: facebook/dinov2-base # its features take 250 GB of disk
  weight: 0.5 # on block 8 of 28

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
  objective: flow
  timesteps: uniform
  shift: 1.0

sampling:
  sampler: sde
  steps: 250
  shift: 1.0
  guidance: 1.8
  guidance_below: 700

# @package _global_
defaults:
  - _self_
  - /optim: muon
  - /model: speech_dit_mini
  - /data: spoken_digits

recipe:
  name: speech_dit
  _target_: steadytrain_recipes.speech_dit.SpeechDit

trainer:
  max_steps: 2000
  validate_every: 500

optim:
  lr: 6.0e-3
  weight_decay: 0.05

schedule:
  warmup: 0.05
  decay: linear

ema:
  decay: 0.999

text:
  case: lower

diffusion:
  timesteps: logit_normal

sampling:
  sampler: multistep
  steps: 16
  guidance: 4.0

# @package _global_
defaults:
  - override /recipe: dit
  - override /model: dit_mini
  - override /data: fashion_mnist
  - _self_

trainer:
  max_steps: null
  max_minutes: 9
  validate_every: 1000

sampling:
  guidance: 1.8

# @package _global_
# The recipe chooses the model and its settings for this many minutes on your machine.
defaults:
  - override /recipe: dit
  - override /data: cifar10
  - _self_

trainer:
  max_steps: null
  max_minutes: 60

# @package _global_
defaults:
  - override /recipe: dit
  - override /data: fashion_mnist
  - _self_

trainer:
  max_steps: null
  max_minutes: 9

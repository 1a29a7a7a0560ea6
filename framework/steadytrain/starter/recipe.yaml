# @package _global_
defaults:
  - _self_
  - /optim: adamw

recipe:
  name: {name}
  _target_: {package}.recipe.Classifier

data:
  train: null # a file from numpy.savez, with arrays x and y. Null: three spirals
  batch_size: 64
  jitter: 0.02

model:
  width: 64
  depth: 2

trainer:
  max_steps: 300
  validate_every: 100

optim:
  lr: 1.0e-2

# Later entries win. `steadytrain train recipe=NAME --cfg job` shows every key with its value.
defaults:
  - _self_
  - stability: default
  - recipe: null
  - experiment: null
  - hparams_search: null

seed: 0

run:
  dir: null # a new folder under runs/

trainer:
  precision: fp32 # fp32, bf16, fp16 or auto
  device: auto
  accumulate: 1
  log_every: 50

checkpoint:
  every_steps: 500
  keep: 2

# @package _global_
defaults:
  - override /recipe: asr_ctc
  - override /data: an4
  - _self_

trainer:
  max_steps: null
  max_minutes: 9
  validate_every: 500

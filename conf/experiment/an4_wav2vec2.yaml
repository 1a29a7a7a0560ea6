# @package _global_
defaults:
  - override /recipe: asr_ctc
  - override /model: wav2vec2
  - override /data: an4
  - _self_

trainer:
  max_steps: null
  max_minutes: 10
  log_every: 10

data:
  batch_seconds: 12

# @package _global_
# Each `auto` follows from the corpus, the run's length and the machine, and is logged.
defaults:
  - _self_
  - /optim: muon
  - /model: conformer
  - /data: spoken_digits

recipe:
  name: asr_ctc
  _target_: steadytrain_recipes.asr_ctc.AsrCtc

trainer:
  max_steps: 1000
  validate_every: auto
  precision: auto

data:
  batch_seconds: auto
  workers: auto
  cache_mb: auto

optim:
  lr: auto
  weight_decay: 0.15

schedule:
  warmup: 0.05
  decay: linear

augment:
  masks_after_steps: 500
  masks_after_epochs: 2
  frequency_masks: auto
  time_masks_per_second: auto
  frequency_warp: auto
  distortion: auto

features:
  mels: auto

tokenizer:
  kind: auto # auto, char, word or sentencepiece
  vocab_size: auto

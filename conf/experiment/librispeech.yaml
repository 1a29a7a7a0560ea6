# @package _global_
# Conformer (L) with CTC, for about 100 epochs. Not yet trained to the end, and so not tuned.
defaults:
  - override /recipe: asr_ctc
  - override /model: conformer_l
  - override /optim: adamw
  - override /data: librispeech
  - _self_

trainer:
  max_steps: 120000
  validate_every: 1000
  precision: auto

checkpoint:
  every_steps: 1000
  average_best: 10

optim:
  lr: 1.0e-3
  weight_decay: 0.01

schedule:
  warmup: 0.08
  decay: cosine

features:
  mels: 80

tokenizer:
  kind: sentencepiece
  vocab_size: 500

augment:
  frequency_mask_share: 0.34
  time_masks_per_second: 0.8
  time_mask_frames: 60

# @package _global_
# The recipe's largest model, trained as icefall's CR-CTC Zipformer is: 50 epochs of two views, with
# 500 tokens and heavy time masks. It has not been trained to the end, and so is not tuned.
defaults:
  - override /recipe: asr_ctc
  - override /data: librispeech
  - _self_

model:
  width: 512
  depth: 14
  outer_depth: 6
  heads: 8
  mlp_ratio: 4
  kernel: 15
  norm_groups: 0
  subsampling_channels: 128
  extra_convolutions: 1
  dropout: 0.1

consistency: 0.2

trainer:
  max_steps: null
  max_epochs: 50
  validate_every: 1000

checkpoint:
  every_steps: 1000
  average_best: 10

optim:
  lr: 2.0e-3
  weight_decay: 0.05

features:
  mels: 80

tokenizer:
  kind: sentencepiece
  vocab_size: 500

augment:
  masks_after_epochs: 0
  distortion: 0 # it is for small corpora
  frequency_mask_share: 0.34
  time_masks_per_second: 0.75 # about 37% of the frames, before the masks overlap
  time_mask_frames: 100

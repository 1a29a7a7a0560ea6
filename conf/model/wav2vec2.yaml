# @package _global_
# A pretrained Hugging Face encoder. It needs the transformers extra.
defaults:
  - override /optim: adamw

model:
  _target_: steadytrain_recipes.asr_ctc.Wav2Vec2Config
  pretrained: facebook/wav2vec2-base-960h # a hub name or a folder
  head: auto # auto, own or new
  freeze_feature_extractor: true
  lora_rank: null # null trains all weights

trainer:
  precision: fp32

optim:
  lr: auto # higher for a new alphabet, and with LoRA
  weight_decay: 0.01

text:
  punctuation: auto # removed if the head has none

schedule:
  warmup: 0.1

augment:
  masks_after_steps: 0
  masks_after_epochs: 0
  frequency_masks: 0
  time_masks_per_second: 0.5
  time_mask_frames: 20

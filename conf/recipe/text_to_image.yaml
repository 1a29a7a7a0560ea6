# @package _global_
# It needs: model.pretrained=PIPELINE data.train=FOLDER
defaults:
  - _self_
  - /optim: adamw

recipe:
  name: text_to_image
  _target_: steadytrain_recipes.text_to_image.TextToImage

model:
  pretrained: null # the hub name or folder of a diffusers pipeline
  lora_rank: 16 # null trains all weights
  base_dtype: auto # auto, bf16, fp16 or fp8

data:
  train: null # a folder of images with captions
  resolution: 1024
  batch_size: 1

trainer:
  max_steps: 1000
  validate_every: 250
  precision: auto
  activation_checkpointing: true

checkpoint:
  every_steps: 250

optim:
  lr: 1.0e-4

schedule:
  warmup: 0.05
  decay: cosine

# @package _global_
# It needs the transformers extra.
defaults:
  - _self_
  - /optim: adamw

recipe:
  name: whisper
  _target_: steadytrain_recipes.whisper.Whisper

model:
  pretrained: openai/whisper-tiny # a hub name or a folder
  language: null # for rows that state none: a code, or auto. Null detects it in the training data
  task: null # transcribe or translate
  lora_rank: null # null trains all weights

data:
  train: null # with no path given, the embedded synthetic digit strings
  batch_size: 4

trainer:
  max_steps: 1000
  log_every: 10
  validate_every: 200
  decode_every: null # generate at every validation
  decode_samples: 200

checkpoint:
  every_steps: 200

optim:
  lr: null # 3e-5, or 1e-3 with LoRA
  lr_factors:
    encoder: 0.2 # at the full rate, it forgets the languages that the data lacks
  weight_decay: 0.01

schedule:
  warmup: 0.05
  decay: linear

augment:
  speeds: [1.0]
  frequency_masks: 0
  time_masks_per_second: 0
  join_probability: 0.5 # into long windows with times, which the model would otherwise forget

scoring:
  normalizer: simple # none, simple, whisper_basic or whisper_english

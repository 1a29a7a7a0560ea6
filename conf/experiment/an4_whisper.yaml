# @package _global_
defaults:
  - override /recipe: whisper
  - _self_

model:
  language: en

text:
  case: lower # Whisper needs more tokens for words in capitals

data:
  root: ??? # the folder that holds etc/ and wav/
  hold_out: speakers
  valid_share: 0.1

trainer:
  max_steps: null
  max_minutes: 12

# Muon for the linear layers in blocks, AdamW for the rest.
defaults:
  - adamw
  - _self_

_target_: steadytrain.optim.MuonConfig
momentum: 0.95

defaults:
  - stability: default
  - recipe: dit
  - _self_

hydra:
  searchpath: [pkg://steadytrain.conf] # the groups recipe, model, data, optim and stability

stability:
  heal: true

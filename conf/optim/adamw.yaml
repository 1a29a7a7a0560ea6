# lr and weight_decay come from the recipe.
_target_: steadytrain.optim.AdamWConfig
betas: [0.9, 0.98]
eps: 1.0e-8

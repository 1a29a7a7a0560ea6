_target_: steadytrain_recipes.dit.DiTModelConfig
width: 128
depth: 4
heads: 4
mlp_ratio: 2
patch_size: null # at most 8 by 8 patches
qk_norm: false
swiglu: true

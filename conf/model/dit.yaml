# A DiT inside a convolutional stem, of the size that the images and the run's length call for.
_target_: steadytrain_recipes.dit.DiTModelConfig
width: auto
depth: auto
heads: auto
mlp_ratio: auto
patch_size: auto
stem_channels: auto
stem_depth: auto
qk_norm: false
swiglu: true
rope: false

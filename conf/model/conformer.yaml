# A Conformer of the size that the corpus and the run's length call for.
_target_: steadytrain_recipes.asr_ctc.ConformerConfig
width: auto
depth: auto
outer_depth: auto
heads: auto
mlp_ratio: auto
kernel: auto
norm_groups: auto
subsampling: auto
subsampling_channels: auto
extra_convolutions: auto
dropout: auto

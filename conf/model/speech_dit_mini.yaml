_target_: steadytrain_recipes.speech_dit.SpeechDiTModelConfig
width: 128
depth: 4
heads: 4
mlp_ratio: 2

# LibriSpeech's 960 hours. The batch is global: 200 seconds for each of 8 GPUs.
root: ??? # the folder that holds train-clean-100/, dev-other/ and so on
train:
  - ${data.root}/train-clean-100
  - ${data.root}/train-clean-360
  - ${data.root}/train-other-500
valid: ${data.root}/dev-other
test: ${data.root}/test-clean
batch_seconds: 1600
workers: auto
cache_mb: 0

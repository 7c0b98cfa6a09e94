# A tag for each word.
objective:
  kind: tag
data:
  length: 128
  holdout: 0.05
train:
  epochs: 3
  batch_size: 32
  device_tokens: 4096
optimizer:
  base_rate: 5.0e-5
  schedule: linear
  warmup_share: 0.06
  beta2: 0.999
evaluation:
  rows: 20000
checkpoint:
  keep: 1

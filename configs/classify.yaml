# A class or a number for a text or a pair.
objective:
  kind: classify
data:
  length: 128
  holdout: 0.05
train:
  epochs: 3
  batch_size: 32
  device_tokens: 4096
optimizer:
  base_rate: 3.0e-5
  schedule: linear
  warmup_share: 0.06
  beta2: 0.999
evaluation:
  rows: 20000
checkpoint:
  keep: 1

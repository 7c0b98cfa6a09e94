# A cross-encoder that scores a document for a query.
objective:
  kind: rerank
data:
  length: 256
  holdout: 0.05
train:
  epochs: 2
  batch_size: 16
  device_tokens: 16384
optimizer:
  base_rate: 3.0e-5
  schedule: linear
  warmup_share: 0.06
  beta2: 0.999
evaluation:
  rows: 2048
checkpoint:
  keep: 1

# A cross-encoder that scores a document for a query.
objective:
  kind: rerank
data:
  length: 256
  holdout: auto
train:
  steps: auto
  batch_size: 16
  device_tokens: 16384
optimizer:
  learning_rate: auto
  schedule: linear
  warmup_share: 0.1
  beta2: 0.999
evaluation:
  folds: auto
  rows: 2048
checkpoint:
  keep: 1

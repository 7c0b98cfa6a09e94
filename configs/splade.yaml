# A sparse retriever, from queries and their documents. It starts from a masked language model.
objective:
  kind: splade
data:
  length: 256
  holdout: 0.05
train:
  epochs: 3
  batch_size: 32
  device_tokens: 16384
optimizer:
  base_rate: 5.0e-5
  schedule: linear
  warmup_share: 0.06
  beta2: 0.999
evaluation:
  rows: 2048
checkpoint:
  keep: 1

# Adapts an embedding model to a collection, with no labels. It needs init_from.
objective:
  kind: adapt
  lists: 100
data:
  length: 256
train:
  epochs: 1
  batch_size: 1
  device_tokens: 16384
optimizer:
  base_rate: 2.5e-5
  schedule: linear
  warmup_share: 0.06
  beta2: 0.999
evaluation:
  every: 1000
checkpoint:
  keep: 1
  minutes: 5

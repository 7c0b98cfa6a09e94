# Learns one family of proteins, to score its mutations. It starts from init_from, such as ESM-2, or else from scratch.
data:
  length: auto
  cluster_identity: 0.8
  holdout: 0.03
train:
  steps: auto
  batch_size: 8
  log_every: 10
optimizer:
  learning_rate: auto
  schedule: linear
  warmup_share: 0.06
evaluation:
  rows: 256

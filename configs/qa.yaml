# Answers to questions, as parts of their contexts.
objective:
  kind: qa
data:
  length: 384
  holdout: auto
train:
  steps: auto
  batch_size: auto
  device_tokens: 4096
optimizer:
  learning_rate: auto
  schedule: linear
  warmup_share: 0.1
  beta2: 0.999
evaluation:
  folds: auto
  rows: 20000
checkpoint:
  keep: 1

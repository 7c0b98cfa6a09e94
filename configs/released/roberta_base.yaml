# RoBERTa-base with its published schedule.
model:
  vocab_size: 50265
  layers: 12
  width: 768
  heads: 12
  mlp_width: 3072
  gated_mlp: false
  bias: true
  norm_placement: post
  positions: learned
  max_positions: 512
  dropout: 0.1
  init: fixed
  token_types: 1
  position_offset: 1  # The trained tokenizer's padding id plus one.
objective:
  kind: masked
data:
  train: tfds:c4/en
  length: 512
  holdout: 0.0001
train:
  steps: 500000
  batch_size: 8192
  log_every: 20
optimizer:
  learning_rate: 6.0e-4
  schedule: linear
  warmup_share: 0.048
evaluation:
  every: 2000
  rows: 8192

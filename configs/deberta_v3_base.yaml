# DeBERTa-v3-base: ELECTRA's objective with disentangled attention and gradient-disentangled embedding sharing.
model:
  vocab_size: 128100
  layers: 12
  width: 768
  heads: 12
  mlp_width: 3072
  gated_mlp: false
  bias: true
  norm_placement: post
  norm_eps: 1.0e-7
  positions: disentangled
  relative_buckets: 256
  relative_max_distance: 512
  max_positions: 512
  dropout: 0.1
  init: fixed
objective:
  kind: electra
  generator_layers: 6
  generator_width: 768
  disentangled: true
data:
  train: hf://datasets/HuggingFaceFW/fineweb-edu@87f09149ef4734204d70ed1d046ddc9ca3f2b8f9/sample/100BT/*.parquet
  length: 512
  holdout: 0.0001
train:
  steps: 500000
  batch_size: 8192
  log_every: 20
optimizer:
  learning_rate: 6.0e-4
  schedule: linear
  warmup_share: 0.02
evaluation:
  every: 2000
  rows: 8192

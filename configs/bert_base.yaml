# BERT-base with its published schedule, all at length 512 and without next-sentence prediction.
model:
  vocab_size: 30522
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
  norm_eps: 1.0e-12
  token_types: 2
objective:
  kind: masked
data:
  train: hf://datasets/wikimedia/wikipedia@b04c8d1ceb2f5cd4588862100d08de323dccfbaa/20231101.en/*.parquet
  length: 512
  holdout: 0.001
train:
  steps: 1000000
  batch_size: 256
  log_every: 100
optimizer:
  learning_rate: 1.0e-4
  schedule: linear
  warmup_share: 0.01
  beta2: 0.999
evaluation:
  every: 5000

# The original architecture, small. It stays near the unigram loss far longer than modern_tiny does.
model:
  vocab_size: 4096
  layers: 2
  width: 128
  heads: 2
  mlp_width: 512
  gated_mlp: false
  bias: true
  norm_placement: post
  norm_eps: 1.0e-12
  positions: learned
  max_positions: 512
  token_types: 2
  init: fixed
objective:
  kind: masked
data:
  length: 128
  holdout: 0.03
train:
  steps: 1200
  batch_size: 16
optimizer:
  learning_rate: 1.0e-3
  warmup_share: 0.1

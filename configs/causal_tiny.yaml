# The baseline: a small ModernBERT under a causal mask, predicting each next token.
# On Wikipedia, whose unigram loss is 6.9, one seed reaches a held-out loss of 4.84.
model:
  vocab_size: 4096
  layers: 2
  width: 128
  heads: 4
  mlp_width: 192
  window: 8
  causal: true
objective:
  kind: next_token
data:
  length: 128
  holdout: 0.03
train:
  steps: 800
  batch_size: 16
optimizer:
  learning_rate: 3.0e-3
  decay_share: 0.4

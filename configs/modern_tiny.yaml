# A small ModernBERT that learns in minutes on a CPU.
# On Wikipedia, whose unigram loss is 6.9, one seed reaches a held-out loss of 4.39.
model:
  vocab_size: 4096
  layers: 2
  width: 128
  heads: 4
  mlp_width: 192
  window: 4
  init: local
objective:
  kind: masked
  rate: 0.3
data:
  length: 128
  holdout: 0.03
train:
  steps: 650
  batch_size: 16
  unigram_start: true
optimizer:
  kind: muon
  learning_rate: 5.0e-3
  decay_share: 0.3

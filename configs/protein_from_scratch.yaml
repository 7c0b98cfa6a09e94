# What `protein` stands for without init_from: a small new encoder with one token for each residue.
model:
  layers: 4
  width: 96
  heads: 3
  mlp_width: 192
  window: 32
  global_every: 3
  init: local
objective:
  kind: masked
  rate: 0.3
data:
  tokenizer: characters
  length: auto
  cluster_identity: 0.8
  holdout: 0.03
train:
  steps: auto
  batch_size: 16
  unigram_start: true
optimizer:
  kind: muon
  learning_rate: 3.0e-3
  weight_decay: 0.1
  warmup_share: 0.02
  decay_share: 0.4
evaluation:
  rows: 256

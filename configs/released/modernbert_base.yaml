# ModernBERT-base and the first phase of its schedule, with AdamW in place of StableAdamW.
model:
  vocab_size: 50368
  layers: 22
  width: 768
  heads: 12
  mlp_width: 1152
  window: 128
  init: depth_scaled
objective:
  kind: masked
  rate: 0.3
data:
  train: tfds:c4/en
  length: 1024
  holdout: 0.0001
train:
  tokens: 1700000000000
  batch_size: 4608
  log_every: 20
optimizer:
  learning_rate: 8.0e-4
  warmup_share: 0.002
  decay_share: 0.1
  weight_decay: 0.0125  # The published 1e-5 a step, divided by the learning rate, which multiplies it here.
evaluation:
  every: 2000
  rows: 4608

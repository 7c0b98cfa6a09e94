# Text to text, with a T5.
objective:
  kind: seq2seq
data:
  length: 128
  holdout: 0.05
train:
  epochs: 3
  batch_size: 16
  device_tokens: 4096
optimizer:
  learning_rate: 3.0e-4
  schedule: linear
  warmup_share: 0.06
  beta2: 0.999
evaluation:
  rows: 2048
checkpoint:
  keep: 1

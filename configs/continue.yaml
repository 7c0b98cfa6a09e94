# Goes on from init_from on one GPU. The model, the tokenizer and the objective come from there.
data:
  length: 512
  holdout: 0.02
train:
  epochs: 1
  batch_size: 32
  device_tokens: 4096
  log_every: 10
optimizer:
  learning_rate: 5.0e-5
  schedule: linear
  warmup_share: 0.06
evaluation:
  rows: 256

# Goes on from init_from on one GPU. The model, the tokenizer and the objective come from there.
data:
  length: 512
  holdout: 0.02
train:
  steps: auto
  batch_size: auto
  device_tokens: 4096
  log_every: 10
optimizer:
  learning_rate: auto
  schedule: linear
  warmup_share: 0.06
evaluation:
  rows: 256

# What `adapt` runs without init_from. The weights start from a latent semantic analysis of the collection.
model:
  vocab_size: 32768  # Most words must be whole tokens.
  layers: 1
  width: 384
  heads: 6
  mlp_width: 256
objective:
  kind: adapt
  lists: 300
data:
  length: 256
train:
  epochs: 1
  batch_size: 1
  device_tokens: 16384
optimizer:
  learning_rate: 3.0e-4
  embedding_factor: 8
  weight_decay: 0
  schedule: linear
  warmup_share: 0.06
evaluation:
  every: 1000
checkpoint:
  keep: 1
  minutes: 5

# A student with a third of the teacher's layers. It learns what objective.teacher does: masking, embedding or reranking.
init_layers: 0.33
data:
  length: 256
  holdout: 0.01
train:
  epochs: 1
  batch_size: 16
  device_tokens: 16384
optimizer:
  base_rate: 2.0e-4
  schedule: linear
  warmup_share: 0.05
evaluation:
  rows: 128
checkpoint:
  keep: 1

# T5-base (1.0) with its published baseline schedule.
model:
  vocab_size: 32128
  layers: 12
  decoder_layers: 12
  width: 768
  heads: 12
  mlp_width: 3072
  gated_mlp: false
  activation: relu
  norm: rms
  norm_eps: 1.0e-6
  embedding_norm: false
  positions: relative
  scale_attention: false
  dropout: 0.1
objective:
  kind: span_corruption
data:
  train: hf://datasets/HuggingFaceFW/fineweb-edu@87f09149ef4734204d70ed1d046ddc9ca3f2b8f9/sample/100BT/*.parquet
  length: 512
  holdout: 0.0001
train:
  steps: 524288
  batch_size: 128
  log_every: 100
optimizer:
  kind: adafactor
  learning_rate: 0.01
  schedule: rsqrt
  warmup_steps: 10000
  weight_decay: 0
  clip_norm: null
evaluation:
  every: 5000

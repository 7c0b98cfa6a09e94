run_dir: staged
model:
  vocab_size: '384'
  layers: '1'
  width: '8'
  heads: '2'
  mlp_width: '8'
  window: 4
  init: local
objective:
  kind: masked
  rate: 0.3
data:
  length: '32'
  holdout: '0'
  train: staged.txt
  cache_dir: staged_cache
train:
  steps: 650
  batch_size: '4'
  unigram_start: true
  log_every: '1'
optimizer:
  kind: adamw
  learning_rate: '5.0e-3'
  decay_share: 0.3
checkpoint:
  every: '2'
compute:
  dtype: float32
stages:
- name: short
  train.steps: 2
- name: long
  train.steps: 4
  data.length: 64
  init_optimizer: true

run_dir: classifier
seed: 0
init_from: masked
init_generator: null
init_step: null
init_optimizer: false
model:
  vocab_size: 384
  layers: 1
  decoder_layers: 0
  width: 8
  embedding_width: null
  heads: 2
  head_size: null
  mlp_width: 8
  gated_mlp: true
  activation: gelu
  bias: false
  norm: layer
  norm_placement: pre
  norm_eps: 1.0e-05
  embedding_norm: true
  positions: rotary
  max_positions: 8192
  position_offset: 0
  token_types: 0
  rotary_base: 10000.0
  local_rotary_base: 10000.0
  relative_buckets: 32
  relative_max_distance: 128
  window: 8
  global_every: 3
  causal: false
  scale_attention: true
  tied_output: true
  dropout: 0.1
  attention_dropout: 0.0
  init: fan_in
objective:
  kind: classify
  regression: null
data:
  format: null
  field: null
  label: null
  documents: null
  encoding: null
  skip_broken: null
  train:
  - format: null
    field: null
    label: null
    documents: null
    encoding: null
    skip_broken: null
    path: labelled.csv
    weight: null
  validation: []
  holdout: 0.05
  tokenizer: null
  length: 32
  negatives_from: null
  negatives: 4
  shuffle_blocks: 64
  cache_dir: cache
train:
  steps: 6
  tokens: null
  epochs: null
  batch_size: 8
  microbatches: 1
  device_tokens: 4096
  ramp_steps: 0
  unigram_start: false
  log_every: 1
  profile_steps: null
optimizer:
  kind: adamw
  learning_rate: 0.01
  schedule: rsqrt
  warmup_share: 0.06
  warmup_steps: null
  decay_share: 0.2
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-06
  weight_decay: 0.01
  clip_norm: 1.0
evaluation:
  every: 6
  rows: 20000
  metric: null
checkpoint:
  every: null
  minutes: 15.0
  keep: 1
  keep_every: null
compute:
  dtype: auto
  attention: auto
  remat: false
  scan: null
mesh:
  fsdp: 1
distributed:
  coordinator: null
  processes: null
  process: null

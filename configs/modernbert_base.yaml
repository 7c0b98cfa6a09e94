# ModernBERT-base and the three phases of its schedule, with AdamW in place of StableAdamW.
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
  train: hf://datasets/HuggingFaceFW/fineweb-edu@87f09149ef4734204d70ed1d046ddc9ca3f2b8f9/sample/100BT/*.parquet
  length: 1024
  holdout: 0.0001
train:
  tokens: 2000000000000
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
stages:
  - name: pretrain
    share: 0.85
    optimizer: {decay_share: 0}
  - name: long_context
    share: 0.125
    init_optimizer: true
    model: {rotary_base: 160000}
    data: {length: 8192}
    train: {batch_size: 576}
    optimizer: {learning_rate: 3.0e-4, warmup_share: 0, decay_share: 0, weight_decay: 0.033}
    evaluation: {rows: 576}
  # The original draws on better sources in this phase. Name yours with stages.decay.data.train.
  - name: decay
    share: 0.025
    init_optimizer: true
    data: {length: 8192}
    train: {batch_size: 576}
    optimizer: {learning_rate: 3.0e-4, schedule: wsd_sqrt, warmup_share: 0, decay_share: 1, weight_decay: 0.033}
    evaluation: {rows: 576}

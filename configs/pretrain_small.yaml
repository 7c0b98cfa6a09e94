# A small encoder of a fixed size, in just under 1e14 FLOPs. `pretrain` chooses the size for a budget.
model:
  vocab_size: 8192
  layers: 4
  width: 128
  heads: 4
  mlp_width: 192
  window: 8
objective:
  kind: masked
  rate: 0.3
  bag_of_words: 1
data:
  length: 128
  holdout: 0.01
train:
  tokens: 16384000
  batch_size: 32
  unigram_start: true
optimizer:
  kind: muon
  learning_rate: 4.0e-3
  embedding_factor: 0.15  # A table that stays small is quick to adapt in fine-tuning.
  weight_decay: 0.1
  warmup_share: 0.02
  decay_share: 0.4
evaluation:
  rows: 256

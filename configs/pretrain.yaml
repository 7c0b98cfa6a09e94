# A new encoder, as large as train.minutes and the corpus allow.
model:
  vocab_size: auto
  width: auto
  layers: auto
  heads: auto
  mlp_width: auto
  window: auto
  init: local
objective:
  kind: masked
  rate: 0.3
  bag_of_words: 1
data:
  length: auto
  holdout: 0.01
train:
  minutes: 10
  batch_size: auto
  unigram_start: true
  cooccurrence_start: true
optimizer:
  kind: muon
  learning_rate: auto
  embedding_factor: 0.15  # A table that stays small is quick to adapt in fine-tuning.
  query_key_factor: 0.25  # At the full rate, attention saturates, and a run can collapse late.
  weight_decay: 0.1
  warmup_share: 0.02
  decay_share: 0.4
evaluation:
  rows: 256

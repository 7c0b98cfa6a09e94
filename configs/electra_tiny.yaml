# ELECTRA on the modern encoder: the original one learns nothing in minutes.
# On Wikipedia, whose unigram loss is 6.9, one seed reaches a held-out loss of 5.22, and an AUC of 0.77.
model:
  vocab_size: 4096
  layers: 2
  width: 128
  heads: 4
  mlp_width: 192
  window: 8
objective:
  kind: electra
  generator_layers: 1
  generator_width: 64
data:
  length: 128
  holdout: 0.03
train:
  steps: 1200
  batch_size: 16
optimizer:
  learning_rate: 1.0e-3
  decay_share: 0.4

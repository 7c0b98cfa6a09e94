# A small T5 1.1. Short rows let it find its spans' places in minutes.
# On Wikipedia, whose unigram loss is 6.9, one seed reaches a held-out loss of 6.02.
model:
  vocab_size: 4096
  layers: 2
  decoder_layers: 2
  width: 128
  heads: 4
  mlp_width: 192
  gated_mlp: true
  activation: gelu_tanh
  norm: rms
  norm_eps: 1.0e-6
  embedding_norm: false
  positions: relative
  scale_attention: false
  tied_output: false
objective:
  kind: span_corruption
data:
  length: 64
  holdout: 0.03
train:
  steps: 1300
  batch_size: 32
optimizer:
  kind: adafactor
  learning_rate: 0.03
  schedule: rsqrt
  warmup_steps: 300
  weight_decay: 0
  clip_norm: null

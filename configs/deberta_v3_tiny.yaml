# DeBERTa-v3's recipe at a size that trains in minutes.
# On Wikipedia, whose unigram loss is 6.9, one seed reaches a held-out loss of 4.51, and an AUC of 0.74.
model:
  vocab_size: 4096
  layers: 2
  width: 128
  heads: 4
  mlp_width: 256
  gated_mlp: false
  bias: true
  norm_placement: post
  norm_eps: 1.0e-7
  positions: disentangled
  relative_buckets: 16
  relative_max_distance: 128
  max_positions: 512
  convolution: 3  # As in DeBERTa-v2. Attention alone takes longer than this run to find a token's neighbours.
objective:
  kind: electra
  generator_layers: 1
  generator_width: 64
  disentangled: true
data:
  length: 64
  holdout: 0.03
train:
  steps: 1200
  batch_size: 32
optimizer:
  learning_rate: 1.0e-3
  decay_share: 0.6

"""Flax NNX models. Their options name mechanisms, and no code here knows a model family."""

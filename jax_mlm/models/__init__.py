"""Flax NNX models. Options name mechanisms; no code here knows a model family."""

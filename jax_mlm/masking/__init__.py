"""Corruptions: pure functions of a key and arrays, which import only jax, numpy and chex."""

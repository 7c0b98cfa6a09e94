"""Scoring a trained model, as `jax-mlm evaluate` does."""

"""Searching a corpus with a trained model."""

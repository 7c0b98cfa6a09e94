"""Searching a corpus, with a trained model or with keywords."""

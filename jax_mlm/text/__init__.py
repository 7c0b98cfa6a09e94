"""Tokenizers, and the batches and examples that the data, the models and the objectives share."""

"""Imports and exports Hugging Face models, without PyTorch."""

"""Whole jobs: configs, the training loop, run folders and trained models."""

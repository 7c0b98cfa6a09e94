"""Tokenized text, which is stored once and reused by every run."""

"""Objectives that learn from documents without labels."""

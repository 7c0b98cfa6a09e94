"""Objectives that learn from examples."""

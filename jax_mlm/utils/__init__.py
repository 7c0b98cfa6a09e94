"""Errors, storage and progress messages, which every other package uses."""

"""Optimizers, learning-rate schedules, freezing and LoRA."""

"""What a run stores: its config, checkpoints and metrics."""

"""The step, its sharding, optimizers and checkpoints."""

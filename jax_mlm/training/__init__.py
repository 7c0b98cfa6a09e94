"""The training loop, and everything that it needs before its first step."""

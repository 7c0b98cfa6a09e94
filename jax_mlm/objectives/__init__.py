"""What is learned. Every objective runs on the same step and loop."""

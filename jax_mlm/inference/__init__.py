"""Loading a trained model and running it."""

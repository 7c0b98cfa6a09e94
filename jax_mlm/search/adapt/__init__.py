"""Making training examples from a collection that has no labels."""

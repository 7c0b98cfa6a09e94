"""What comes before the first step: the starting models, the data, the objective and the first state."""

"""Training. Start at `train.py`, which shows the order of a run. `setup/` has what comes before the first step."""

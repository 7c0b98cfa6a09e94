"""What to run before a long training: `check` tests the machine, and `plan` says what the run will need."""

"""A run's settings: how they are read, resolved into one frozen `RunConfig`, and checked."""

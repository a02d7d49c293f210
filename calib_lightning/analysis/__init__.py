"""What follows from a run's records: the guarantees that can be given, and whether the model should be shipped."""

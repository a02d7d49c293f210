"""Fixed members and a readout: the form that every method takes once it is trained."""

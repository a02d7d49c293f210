"""Training with Lightning, in stages that can each be killed and resumed."""

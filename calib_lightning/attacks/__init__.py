"""Adversarial attacks, through foolbox, on any module from pixels in [0, 1] to logits or log-probabilities."""

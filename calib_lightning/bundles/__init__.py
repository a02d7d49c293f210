"""A predictor on disk, with all that it needs to label new images and nothing of its training."""

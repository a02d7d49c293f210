"""The largest input that is taken. Anything larger is refused before it is read."""

CLASSES = 50_000
PIXELS = 170_000_000  # In one image.
ASPECT = 100  # An image's long side over its short one.
ROWS = 10_000_000  # Of predictions.
VALUES = 120_000_000  # Rows times columns of predictions. ImageNet's validation set has 50 million.
TEXT_BYTES = 2_000_000_000
DIRICHLET_CLASSES = 200

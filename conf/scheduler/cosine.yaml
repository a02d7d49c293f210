name: cosine  # Falls to zero along half a cosine wave.
warmup: 0  # Epochs over which the learning rate first rises linearly from zero.

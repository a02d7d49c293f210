name: constant  # Holds the learning rate.
warmup: 0  # Epochs over which the learning rate first rises linearly from zero.

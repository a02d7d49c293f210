name: swag  # Holds the learning rate for half of the epochs, then falls linearly to 1% of it.
warmup: 0  # Epochs over which the learning rate first rises linearly from zero.

kind: mnist_cnn
image_size: 28  # Pixels a side that the model resizes to.
dropout: 0.25   # The rate of dropout.

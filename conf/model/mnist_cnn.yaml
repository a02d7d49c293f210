kind: mnist_cnn
image_size: 28
dropout: 0.25

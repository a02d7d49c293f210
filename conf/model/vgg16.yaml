kind: vgg16
image_size: null  # null takes the images at their own size.
dropout: 0.5

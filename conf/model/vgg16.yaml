kind: vgg16
image_size: null  # Pixels a side that the model resizes to. null takes the images at their own size.
dropout: 0.5

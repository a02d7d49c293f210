kind: preresnet
image_size: null  # Pixels a side that the model resizes to. null takes the images at their own size.
depth: 164        # The number of layers.

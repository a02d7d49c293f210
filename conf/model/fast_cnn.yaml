kind: fast_cnn
image_size: null       # Pixels a side that the model resizes to. null takes the images at their own size.
widths: [32, 64, 192]  # The channels of each stage.
